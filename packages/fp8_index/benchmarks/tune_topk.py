"""Times candidate filters for `_topk/tuning.py`. A row prints as the fields of `Filter`."""

from functools import partial

import topk_workloads as selections

from fp8_index._topk import tuning
from fp8_index._topk.tuning import Filter
from kernel_shared import sweep
from kernel_shared.measure import Case

# Segments, block, filter warps, samples, sample run, capacity, warps, resident.
MANY_ROWS = [
    Filter(1, 4096, 4, 2048, 4, 4096, 4, 4),
    Filter(1, 2048, 4, 2048, 4, 4096, 4, 5),
    Filter(1, 2048, 4, 2048, 8, 4096, 4, 4),
    Filter(1, 4096, 8, 2048, 4, 4096, 8, 2),
]
FEW_ROWS = [
    Filter(4, 2048, 4, 2048, 2, 4096, 8),
    Filter(8, 2048, 4, 2048, 4, 4096, 8),
    Filter(8, 2048, 4, 1024, 2, 4096, 8),
    Filter(4, 2048, 4, 1024, 2, 4096, 8),
]
ONE_ROW = [
    Filter(32, 4096, 8, 4096, 4, 8192, 8),
    Filter(32, 4096, 8, 2048, 2, 8192, 16),
    Filter(32, 2048, 4, 2048, 2, 8192, 16),
]
SHORT_ROWS = [Filter(1, 2048, 4, 1024, 4, 4096, 4, 4), Filter(1, 4096, 8, 1024, 4, 4096, 8, 2)]


def cases() -> list[Case]:
    result = []
    for selection, rows in (
        (selections.MANY_LONG, MANY_ROWS),
        (selections.FEW_LONG, FEW_ROWS),
        (selections.SINGLE, ONE_ROW),
        (selections.MANY_CAUSAL, SHORT_ROWS),
        (selections.FEW_SHORT, SHORT_ROWS),
        (selections.CLUSTERED, FEW_ROWS[1:2]),
        (selections.TIED, FEW_ROWS[1:2]),
    ):
        prepare = partial(selections.ours, selection)
        result += sweep.candidates(selection.name, prepare, tuning, "select_row", rows, selection.timer)
    return result


if __name__ == "__main__":
    sweep.main(cases())
