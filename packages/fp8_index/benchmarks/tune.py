"""Times candidate rows for `_score/tuning.py`. A row prints as the fields of `Tiles`, in order."""

from functools import partial

import workloads
from workloads import Comparable, ours

from fp8_index._score import tuning
from kernel_shared import gpu_ms, sweep
from kernel_shared.measure import Case
from kernel_shared.timing import replay_ms


def row(
    columns: int, *, keys: int = 64, stages: int, programs: int, steps: int = 4, requests: int = 128
) -> tuning.Tiles:
    return tuning.Tiles(
        columns=columns,
        keys=keys,
        warps=4,
        stages=stages,
        programs_per_multiprocessor=programs,
        fewest_steps=steps,
        split_sum=True,
        requests=requests,
    )


DECODE_ROWS = [
    row(64, stages=5, programs=3, requests=256),
    row(64, stages=7, programs=4, requests=256),
    *[row(64, stages=stages, programs=4) for stages in (5, 0)],
    *[row(64, keys=128, stages=0, programs=programs, steps=2) for programs in (2, 3)],
]
SINGLE_ROWS = [
    # Every program runs the same long prologue, so fewer programs with more keys in flight each may start sooner.
    *[row(64, stages=stages, programs=programs) for stages, programs in ((7, 4), (7, 3), (9, 3), (9, 2), (11, 2))],
    *[row(64, keys=128, stages=stages, programs=2, steps=2) for stages in (3, 5)],
    *[row(64, stages=stages, programs=programs) for stages in (0, 5) for programs in (2, 3, 4)],
    *[row(64, keys=128, stages=0, programs=programs, steps=2) for programs in (2, 3)],
    *[row(64, keys=256, stages=0, programs=programs, steps=1) for programs in (1, 2)],
]
TWO_QUERY_ROWS = [
    *[row(128, stages=stages, programs=3) for stages in (5, 7, 0)],
    row(128, keys=128, stages=0, programs=2),
]
FOUR_QUERY_ROWS = [row(256, stages=stages, programs=2) for stages in (7, 0)]
PREFILL_ROWS = [
    *[row(256, stages=stages, programs=programs, steps=8) for stages in (0, 5) for programs in (2, 4, 8, 16)],
    row(128, stages=0, programs=6, steps=8),
    row(128, keys=128, stages=0, programs=4, steps=8),
]


def cases() -> list[Case]:
    result = []
    for workload, candidates in (
        (workloads.DECODE, DECODE_ROWS),
        (workloads.SHORT_DECODE, DECODE_ROWS),
        (workloads.RAGGED, DECODE_ROWS),
        (workloads.SINGLE, SINGLE_ROWS),
        (workloads.TWO_QUERIES, TWO_QUERY_ROWS),
        (workloads.FOUR_QUERIES, FOUR_QUERY_ROWS),
        (workloads.EIGHT_QUERIES, FOUR_QUERY_ROWS),
        (workloads.MIXED, PREFILL_ROWS),
        (workloads.LONG_PREFILL, PREFILL_ROWS),
        (workloads.SQUARE_PREFILL, PREFILL_ROWS),
    ):
        prepare = partial(Comparable, ours, workload)
        if workload is workloads.SINGLE:
            result += sweep.candidates(workload.name, prepare, tuning, "select_tiles", candidates, replay_ms)
        else:
            result += sweep.candidates(workload.name, prepare, tuning, "select_tiles", candidates, gpu_ms)
    return result


if __name__ == "__main__":
    sweep.main(cases())
