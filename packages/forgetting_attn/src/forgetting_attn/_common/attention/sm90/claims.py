# A copy of shared/src/kernel_shared/copied/attention/sm90/claims.py. Edit that file and run `nox -s sync`.
"""Hands out the jobs of one launch. A schedule's counter is zero again afterwards, so a call's launches share it.

An optimistic forward pass marks the jobs that it could not do, and a second launch retries only those.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..schedule import ANY_MARKED, COUNTER, IN_ROTATION, MARKS, ONLY_MARKED, Schedule


@gluon.jit
def _claim(schedule: Schedule, total: gl.tensor) -> gl.tensor:
    """Each program ends with one claim that comes too late. The last of those resets the counter."""
    work = gl.atomic_add(schedule.memory + COUNTER, 1, sem="relaxed")
    gl.store(schedule.memory + COUNTER, 0, work == total + gl.num_programs(0) - 1)
    return work


@gluon.jit
def _claim_wanted(schedule: Schedule, total: gl.tensor) -> gl.tensor:
    work = _claim(schedule, total)
    if schedule.order == ONLY_MARKED:
        while gl.load(schedule.memory + MARKS + work, work < total, 1) == 0:
            work = _claim(schedule, total)
    return work


@gluon.jit
def first_work(schedule: Schedule, total: gl.tensor) -> gl.tensor:
    """Even the first job is claimed, so that no job waits for one whose program has yet to find a multiprocessor."""
    work = gl.program_id(0)
    if schedule.order != IN_ROTATION:
        work = total
        if gl.load(schedule.memory + ANY_MARKED, schedule.order == ONLY_MARKED, 1) != 0:
            work = _claim_wanted(schedule, total)
    return work


@gluon.jit
def next_work(schedule: Schedule, work: gl.tensor, total: gl.tensor) -> gl.tensor:
    if schedule.order == IN_ROTATION:
        # Back and forth, so that a program with a long causal job gets a short one next.
        work += 2 * (gl.num_programs(0) - work % gl.num_programs(0)) - 1
    else:
        work = _claim_wanted(schedule, total)
    return work


@gluon.jit
def mark_for_retry(schedule: Schedule, work: gl.tensor, failed_rows: gl.tensor) -> None:
    same_place = gl.zeros_like(failed_rows).to(gl.int32)
    gl.store(schedule.memory + MARKS + work + same_place, 1, failed_rows)
    gl.store(schedule.memory + ANY_MARKED + same_place, 1, failed_rows)
