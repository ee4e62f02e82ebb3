# A copy of shared/src/kernel_shared/copied/attention/sm90/schedule.py. Edit that file and run `nox -s sync`.
"""Hands out the jobs of one launch, through an int32 array that starts as zeros.

An optimistic forward pass marks the jobs that it could not do, and a second launch retries only those.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..pipelines import SCHEDULE_HEADER

_ANY_MARKED = gl.constexpr(2)  # After the counters of the two launches.
_MARKS = gl.constexpr(SCHEDULE_HEADER)


@gluon.jit
def _claim(schedule: gl.tensor, SETUP: gl.constexpr) -> gl.tensor:
    return gl.num_programs(0) + gl.atomic_add(schedule + SETUP.retry, 1, sem="relaxed")


@gluon.jit
def _skip_unmarked(schedule: gl.tensor, work: gl.tensor, total: gl.tensor, SETUP: gl.constexpr) -> gl.tensor:
    if SETUP.retry:
        while gl.load(schedule + _MARKS + work, work < total, 1) == 0:
            work = _claim(schedule, SETUP)
    return work


@gluon.jit
def first_work(schedule: gl.tensor, total: gl.tensor, SETUP: gl.constexpr) -> gl.tensor:
    work = gl.program_id(0)
    if SETUP.retry:
        work = gl.where(gl.load(schedule + _ANY_MARKED) != 0, work, total)
    return _skip_unmarked(schedule, work, total, SETUP)


@gluon.jit
def next_work(schedule: gl.tensor, total: gl.tensor, SETUP: gl.constexpr) -> gl.tensor:
    return _skip_unmarked(schedule, _claim(schedule, SETUP), total, SETUP)


@gluon.jit
def mark_for_retry(schedule: gl.tensor, work: gl.tensor, failed_rows: gl.tensor) -> None:
    same_place = gl.zeros_like(failed_rows).to(gl.int32)
    gl.store(schedule + _MARKS + work + same_place, 1, failed_rows)
    gl.store(schedule + _ANY_MARKED + same_place, 1, failed_rows)
