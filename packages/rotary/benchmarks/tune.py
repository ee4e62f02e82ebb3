"""Times candidate rows for `_tuning.py`."""

from collections.abc import Sequence
from functools import partial

from workloads import LARGE, NORM, NORM_BACKWARD, PARTIAL, POSITIONS, Workload, ours

from kernel_shared import sweep
from rotary._rotate import tuning
from rotary._rotate.tuning import BackwardTiles, Tiles

WHOLE = [Tiles(2048, 4, 2), Tiles(2048, 4, 4), Tiles(4096, 8, 4), Tiles(8192, 8, 4), Tiles(8192, 8, 8)]
WITH_REST = [Tiles(4096, 8, 4), Tiles(4096, 8, 2), Tiles(2048, 8, 1), Tiles(8192, 32, 4), Tiles(16384, 8, 4)]
WITH_WAITS = [Tiles(2048, 4, 4), Tiles(2048, 8, 2), Tiles(2048, 8, 1), Tiles(4096, 8, 4), Tiles(8192, 8, 8)]
BACKWARD = [
    BackwardTiles(*row)
    for row in ((4096, 4, 4), (4096, 4, 12), (2048, 4, 8), (8192, 4, 4), (8192, 8, 3), (2048, 2, 12))
]
SWEEPS: list[tuple[Workload, str, Sequence[Tiles | BackwardTiles]]] = [
    *((each, "select_tiles", WHOLE) for each in LARGE),
    *((each, "select_tiles", WITH_REST) for each in PARTIAL),
    (POSITIONS, "select_tiles", WITH_WAITS),
    (NORM, "select_tiles", WITH_WAITS),
    (NORM_BACKWARD, "select_backward", BACKWARD),
]

if __name__ == "__main__":
    sweep.main(
        [
            case
            for each, selector, rows in SWEEPS
            for case in sweep.candidates(str(each), partial(ours, each), tuning, selector, rows)
        ]
    )
