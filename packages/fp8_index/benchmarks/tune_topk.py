"""Times candidate first rounds for `_topk/tuning.py`. A row prints as the fields of `Tiles`, in order."""

from functools import partial

import topk_workloads as selections

from fp8_index._topk import tuning
from fp8_index._topk.tuning import Tiles
from kernel_shared import sweep
from kernel_shared.measure import Case

LONG_ROWS = [
    Tiles(columns=32768, warps=16, halvings=2, guesses=10, lookahead=0),
    Tiles(columns=32768, warps=16, halvings=2, guesses=10, lookahead=2),
    Tiles(columns=32768, warps=16, halvings=2, guesses=7, lookahead=1),
    Tiles(columns=32768, warps=16, halvings=2, guesses=14, lookahead=1),
    Tiles(columns=32768, warps=8, halvings=2, guesses=10, lookahead=1),
    Tiles(columns=32768, warps=32, halvings=1, guesses=10, lookahead=1),
    Tiles(columns=16384, warps=8, halvings=1, guesses=10, lookahead=0),
    Tiles(columns=16384, warps=8, halvings=1, guesses=10, lookahead=2),
]
SHORT_ROWS = [
    Tiles(columns=8192, warps=2, halvings=1, guesses=10, lookahead=0),
    Tiles(columns=8192, warps=4, halvings=1, guesses=10, lookahead=4),
    Tiles(columns=8192, warps=4, halvings=1, guesses=14, lookahead=0),
    Tiles(columns=8192, warps=8, halvings=0, guesses=10, lookahead=0),
]
SPLIT_ROWS = [
    Tiles(columns=8192, warps=4, halvings=1, guesses=10, lookahead=0),
    Tiles(columns=8192, warps=8, halvings=0, guesses=10, lookahead=0),
    Tiles(columns=16384, warps=8, halvings=1, guesses=10, lookahead=0),
    Tiles(columns=16384, warps=16, halvings=0, guesses=10, lookahead=0),
    Tiles(columns=32768, warps=8, halvings=2, guesses=10, lookahead=1),
    Tiles(columns=32768, warps=16, halvings=2, guesses=10, lookahead=0),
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
