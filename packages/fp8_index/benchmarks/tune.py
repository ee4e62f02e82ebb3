"""Times candidate rows for `_tuning.py`. A row prints as the fields of `Tiles`, in order."""

from functools import partial

import workloads
from workloads import Comparable, ours

from fp8_index._score import tuning
from kernel_shared import gpu_ms, sweep
from kernel_shared.measure import Case
from kernel_shared.timing import replay_ms


def rows(columns: int, *choices: tuple[int, int, int, int, int]) -> list[tuning.Tiles]:
    """Each choice is (keys, stages, programs per multiprocessor, fewest steps, requests)."""
    return [
        tuning.Tiles(columns, keys, 4, stages, programs, steps, True, requests)
        for keys, stages, programs, steps, requests in choices
    ]


DECODE_ROWS = rows(64, (64, 5, 3, 4, 256), (64, 7, 4, 4, 256), (64, 5, 4, 4, 128), (64, 0, 4, 4, 128))
DECODE_ROWS += rows(64, (128, 0, 2, 2, 128), (128, 0, 3, 2, 128))
SINGLE_ROWS = rows(64, *[(64, stages, programs, 4, 128) for stages in (0, 5) for programs in (2, 3, 4)])
SINGLE_ROWS += rows(64, (128, 0, 2, 2, 128), (128, 0, 3, 2, 128), (256, 0, 1, 1, 128), (256, 0, 2, 1, 128))
TWO_QUERY_ROWS = rows(128, (64, 5, 3, 4, 128), (64, 7, 3, 4, 128), (64, 0, 3, 4, 128), (128, 0, 2, 4, 128))
FOUR_QUERY_ROWS = rows(256, (64, 7, 2, 4, 128), (64, 0, 2, 4, 128))
PREFILL_ROWS = rows(256, *[(64, stages, programs, 8, 128) for stages in (0, 5) for programs in (2, 4, 8, 16)])
PREFILL_ROWS += rows(128, (64, 0, 6, 8, 128), (128, 0, 4, 8, 128))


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
