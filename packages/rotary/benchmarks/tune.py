"""Times candidate rows for the `tuning.py` files."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

from workloads import LARGE, NORM, NORM_BACKWARD, PARTIAL, POSITIONS, Workload, ours

from kernel_shared import sweep
from rotary._norm import tuning as norm_tuning
from rotary._norm.tuning import BackwardTiles
from rotary._rotate import tuning as rotate_tuning
from rotary._rotate.tuning import Tiles

WHOLE = [
    Tiles(tile_bytes=2048, most_heads=4, warps=2),
    Tiles(tile_bytes=2048, most_heads=4, warps=4),
    Tiles(tile_bytes=4096, most_heads=8, warps=4),
    Tiles(tile_bytes=8192, most_heads=8, warps=4),
    Tiles(tile_bytes=8192, most_heads=8, warps=8),
]
WITH_REST = [
    Tiles(tile_bytes=4096, most_heads=8, warps=4),
    Tiles(tile_bytes=4096, most_heads=8, warps=2),
    Tiles(tile_bytes=2048, most_heads=8, warps=1),
    Tiles(tile_bytes=8192, most_heads=32, warps=4),
    Tiles(tile_bytes=16384, most_heads=8, warps=4),
]
WITH_WAITS = [
    Tiles(tile_bytes=2048, most_heads=4, warps=4),
    Tiles(tile_bytes=2048, most_heads=8, warps=2),
    Tiles(tile_bytes=2048, most_heads=8, warps=1),
    Tiles(tile_bytes=4096, most_heads=8, warps=4),
    Tiles(tile_bytes=8192, most_heads=8, warps=8),
]
BACKWARD = [
    BackwardTiles(tile_bytes=size, warps=warps, programs_per_multiprocessor=programs)
    for size, warps, programs in ((4096, 4, 4), (4096, 4, 12), (2048, 4, 8), (8192, 4, 4), (8192, 8, 3), (2048, 2, 12))
]
SWEEPS: list[tuple[Workload, ModuleType, str, Sequence[Tiles | BackwardTiles]]] = [
    *((each, rotate_tuning, "select_tiles", WHOLE) for each in LARGE),
    *((each, rotate_tuning, "select_tiles", WITH_REST) for each in PARTIAL),
    (POSITIONS, rotate_tuning, "select_tiles", WITH_WAITS),
    (NORM, norm_tuning, "select_tiles", WITH_WAITS),
    (NORM_BACKWARD, norm_tuning, "select_backward", BACKWARD),
]

if __name__ == "__main__":
    sweep.main(
        [
            case
            for each, tuning, selector, rows in SWEEPS
            for case in sweep.candidates(str(each), partial(ours, each), tuning, selector, rows)
        ]
    )
