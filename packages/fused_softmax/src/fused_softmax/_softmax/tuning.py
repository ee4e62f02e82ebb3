"""Tile tables, measured on an H100. `benchmarks/tune.py` and `benchmarks/tune_widths.py` sweep them.

Every GPU gets them, since shared memory holds little more than the warps' partial sums.
"""

from typing import Literal, NamedTuple, TypeAlias

LONGEST_HELD_ROW = 8192
"""Rows up to this width stay in registers. Longer ones are read twice, a block at a time."""

Loads: TypeAlias = Literal["plain", "fenced", "prefetched"]
"""A fence has all of a step's loads issued before any is used, which takes registers. Rows that are read twice always
have one. To prefetch is to fence, and on NVIDIA GPUs also to ask L2 for the next tile or block."""


class Tiles(NamedTuple):
    thread_elements: int
    """The most elements of a tile that one thread holds. It sets the rows of a tile, or the warps of a wide row."""
    loads: Loads
    most_steps: int = 1
    """The most tiles in one program's walk. A longer walk reads the bias, or writes its gradient, less often."""
    narrowest_chunk: int = 2
    """A held row is cut into at most eight chunks, of at least this many columns."""
    warps: int = 1
    """The fewest warps of a program."""


class Row(NamedTuple):
    widest: int
    """The last row of a table serves every greater width too."""
    forward: Tiles
    backward: Tiles


PORTABLE = (
    Row(32, Tiles(16, "prefetched", 4, 16), Tiles(16, "fenced", 64, 8)),
    Row(128, Tiles(16, "prefetched", 4, 32), Tiles(16, "fenced", 64, 16)),
    Row(224, Tiles(32, "prefetched", 4, 64), Tiles(16, "prefetched", 32)),
    Row(256, Tiles(32, "prefetched", 2, 64), Tiles(16, "fenced", 64)),
    Row(768, Tiles(32, "plain", 2, 128), Tiles(16, "plain", 64, 128)),
    Row(1024, Tiles(32, "fenced", 16), Tiles(16, "fenced", 64, 256)),
    Row(LONGEST_HELD_ROW, Tiles(32, "plain", 4), Tiles(32, "plain", 16)),
    Row(16384, Tiles(16, "prefetched", warps=4), Tiles(16, "prefetched", warps=8)),
    Row(32768, Tiles(16, "prefetched", warps=16), Tiles(16, "prefetched", warps=16)),
)
# Rows that start at odd offsets are moved one element at a time, which takes more registers per element.
PORTABLE_UNALIGNED = (
    Row(128, Tiles(8, "prefetched", 8), Tiles(8, "fenced", 32)),
    Row(512, Tiles(16, "prefetched", 8), Tiles(32, "prefetched", 32)),
    Row(2048, Tiles(16, "prefetched", 8), Tiles(16, "prefetched", 32)),
    Row(LONGEST_HELD_ROW, Tiles(32, "prefetched", 16), Tiles(32, "prefetched", 16)),
    Row(16384, Tiles(16, "prefetched", warps=4), Tiles(16, "prefetched", warps=4)),
    Row(32768, Tiles(16, "prefetched", warps=8), Tiles(16, "prefetched", warps=8)),
)


def select_tiles(width: int, vector: int, backward: bool) -> Tiles:
    """`vector` is the number of elements that can be moved as one vector."""
    table = PORTABLE if vector > 1 else PORTABLE_UNALIGNED
    row = next((row for row in table if width <= row.widest), table[-1])
    return row.backward if backward else row.forward
