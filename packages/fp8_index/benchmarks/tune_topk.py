"""Times candidate first rounds for `_tuning_topk.py`. A row prints as the fields of `Chunks`, in order."""

from functools import partial

import topk_workloads as selections

from fp8_index._topk import tuning
from fp8_index._topk.tuning import Chunks
from kernel_shared import sweep
from kernel_shared.measure import Case

LONG_ROWS = [
    Chunks(32768, 16, 2, 10, 0),
    Chunks(32768, 16, 2, 10, 2),
    Chunks(32768, 16, 2, 7, 1),
    Chunks(32768, 16, 2, 14, 1),
    Chunks(32768, 8, 2, 10, 1),
    Chunks(32768, 32, 1, 10, 1),
    Chunks(16384, 8, 1, 10, 0),
    Chunks(16384, 8, 1, 10, 2),
]
SHORT_ROWS = [
    Chunks(8192, 2, 1, 10, 0),
    Chunks(8192, 4, 1, 10, 4),
    Chunks(8192, 4, 1, 14, 0),
    Chunks(8192, 8, 0, 10, 0),
]
SPLIT_ROWS = [
    Chunks(8192, 4, 1, 10, 0),
    Chunks(8192, 8, 0, 10, 0),
    Chunks(16384, 8, 1, 10, 0),
    Chunks(16384, 16, 0, 10, 0),
    Chunks(32768, 8, 2, 10, 1),
    Chunks(32768, 16, 2, 10, 0),
]


def cases() -> list[Case]:
    result = []
    for selection, rows in (
        (selections.MANY_LONG, LONG_ROWS),
        (selections.FEW_LONG, LONG_ROWS),
        (selections.MANY_CAUSAL, SHORT_ROWS),
        (selections.FEW_SHORT, SHORT_ROWS),
        (selections.SINGLE, SPLIT_ROWS),
        (selections.MILLION, SPLIT_ROWS),
    ):
        prepare = partial(selections.ours, selection)
        result += sweep.candidates(selection.name, prepare, tuning, "select_first_round", rows, selection.timer)
    return result


if __name__ == "__main__":
    sweep.main(cases())
