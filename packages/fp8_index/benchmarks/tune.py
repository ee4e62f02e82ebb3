"""Times candidate rows for `_tuning.py`. A row prints as the fields of `Tiles`, in order."""

from functools import partial

import workloads
from workloads import Comparable, ours

from fp8_index import _tuning
from kernel_shared import gpu_ms, sweep
from kernel_shared.measure import Case
from kernel_shared.timing import replay_ms


def rows(columns: int, *choices: tuple[int, int, int, int, int, bool]) -> list[_tuning.Tiles]:
    """Each choice is (keys, warps, stages, programs per multiprocessor, fewest steps, split sum)."""
    return [_tuning.Tiles(columns, *choice, requests=256) for choice in choices]


DECODE_ROWS = rows(
    64,
    *[(64, 4, 5, programs, 4, True) for programs in (3, 8, 16)],
    *[(64, 4, 7, programs, 4, True) for programs in (3, 4)],
    (64, 4, 5, 4, 4, False),
    (128, 4, 5, 3, 2, True),
    (128, 8, 5, 2, 2, True),
)
SINGLE_ROWS = rows(
    64,
    *[(64, 4, 5, 4, steps, True) for steps in (6, 8)],
    (64, 4, 7, 2, 4, True),
    (128, 4, 5, 3, 2, True),
    (128, 8, 5, 2, 2, True),
)
TWO_QUERY_ROWS = rows(
    128,
    *[(64, 4, 5, programs, 4, True) for programs in (6, 12)],
    *[(64, 4, 7, programs, 4, True) for programs in (2, 3)],
    *[(64, 4, stages, 3, 4, False) for stages in (5, 7)],
)
FOUR_QUERY_ROWS = [
    *rows(256, (64, 4, 5, 4, 4, True), (64, 4, 5, 8, 4, True), (64, 4, 7, 2, 4, True), (64, 4, 5, 2, 4, False)),
    *rows(128, (64, 4, 5, 3, 4, True)),
]
PREFILL_ROWS = [
    *rows(256, *[(64, 4, 5, programs, 8, True) for programs in (4, 8, 32)]),
    *rows(256, *[(64, 4, 5, programs, 8, False) for programs in (8, 16)]),
    *rows(256, (64, 4, 3, 16, 8, True), (64, 4, 7, 16, 8, True)),
    *rows(128, (64, 4, 5, 24, 8, True), (128, 4, 5, 16, 4, True)),
]


def cases() -> list[Case]:
    result = []
    for workload, candidates in (
        (workloads.DECODE, DECODE_ROWS),
        (workloads.SHORT_DECODE, DECODE_ROWS),
        (workloads.SINGLE, SINGLE_ROWS),
        (workloads.TWO_QUERIES, TWO_QUERY_ROWS),
        (workloads.FOUR_QUERIES, FOUR_QUERY_ROWS),
        (workloads.LONG_PREFILL, PREFILL_ROWS),
        (workloads.SQUARE_PREFILL, PREFILL_ROWS),
    ):
        prepare = partial(Comparable, ours, workload)
        if workload is workloads.SINGLE:
            result += sweep.candidates(workload.name, prepare, _tuning, "select_tiles", candidates, replay_ms)
        else:
            result += sweep.candidates(workload.name, prepare, _tuning, "select_tiles", candidates, gpu_ms)
    return result


if __name__ == "__main__":
    sweep.main(cases())
