"""Times candidate rows for `_tuning.py`."""

from functools import partial

from workloads import LARGE, ours

from kernel_shared import sweep
from rotary import _tuning

ROWS = [
    _tuning.Tiles(tile_bytes, most_heads, warps)
    for tile_bytes, warps in ((2048, 2), (4096, 2), (4096, 4), (8192, 4), (8192, 8))
    for most_heads in (1, 8)
]

if __name__ == "__main__":
    sweep.main(
        [
            case
            for each in LARGE
            for case in sweep.candidates(str(each), partial(ours, each), _tuning, "select_tiles", ROWS)
        ]
    )
