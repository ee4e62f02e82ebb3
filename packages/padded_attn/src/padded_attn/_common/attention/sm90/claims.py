# A copy of shared/src/kernel_shared/copied/attention/sm90/claims.py. Edit that file and run `nox -s sync`.
"""Hands out the jobs of one launch through a schedule's counter, which is zero again afterwards.

So all the launches of a call share one schedule. An optimistic forward pass marks the jobs that it could not do, and a
second launch retries only those.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..schedule import ANY_MARKED, COUNTER, MARKS


@gluon.jit
def _claim(schedule: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Each job is followed by one claim, provided that there are no more programs than jobs. The last one resets."""
    earlier_claims = gl.atomic_add(schedule + COUNTER, 1, sem="relaxed")
    gl.store(schedule + COUNTER, 0, earlier_claims == total - 1)
    return gl.num_programs(0) + earlier_claims


@gluon.jit
def _skip_unmarked(schedule: gl.tensor, work: gl.tensor, total: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    if CONFIG.retry:
        while gl.load(schedule + MARKS + work, work < total, 1) == 0:
            work = _claim(schedule, total)
    return work


@gluon.jit
def first_work(schedule: gl.tensor, total: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    work = gl.program_id(0)
    if CONFIG.retry:
        work = gl.where(gl.load(schedule + ANY_MARKED) != 0, work, total)
    return _skip_unmarked(schedule, work, total, CONFIG)


@gluon.jit
def next_work(schedule: gl.tensor, total: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return _skip_unmarked(schedule, _claim(schedule, total), total, CONFIG)


@gluon.jit
def mark_for_retry(schedule: gl.tensor, work: gl.tensor, failed_rows: gl.tensor) -> None:
    same_place = gl.zeros_like(failed_rows).to(gl.int32)
    gl.store(schedule + MARKS + work + same_place, 1, failed_rows)
    gl.store(schedule + ANY_MARKED + same_place, 1, failed_rows)
