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
    Row(
        widest=32,
        forward=Tiles(thread_elements=16, loads="prefetched", most_steps=4, narrowest_chunk=16),
        backward=Tiles(thread_elements=16, loads="fenced", most_steps=64, narrowest_chunk=8),
    ),
    Row(
        widest=128,
        forward=Tiles(thread_elements=16, loads="prefetched", most_steps=4, narrowest_chunk=32),
        backward=Tiles(thread_elements=16, loads="fenced", most_steps=64, narrowest_chunk=16),
    ),
    Row(
        widest=224,
        forward=Tiles(thread_elements=32, loads="prefetched", most_steps=4, narrowest_chunk=64),
        backward=Tiles(thread_elements=16, loads="prefetched", most_steps=32),
    ),
    Row(
        widest=256,
        forward=Tiles(thread_elements=32, loads="prefetched", most_steps=2, narrowest_chunk=64),
        backward=Tiles(thread_elements=16, loads="fenced", most_steps=64),
    ),
    Row(
        widest=768,
        forward=Tiles(thread_elements=32, loads="plain", most_steps=2, narrowest_chunk=128),
        backward=Tiles(thread_elements=16, loads="plain", most_steps=64, narrowest_chunk=128),
    ),
    Row(
        widest=1024,
        forward=Tiles(thread_elements=32, loads="fenced", most_steps=16),
        backward=Tiles(thread_elements=16, loads="fenced", most_steps=64, narrowest_chunk=256),
    ),
    Row(
        widest=LONGEST_HELD_ROW,
        forward=Tiles(thread_elements=32, loads="plain", most_steps=4),
        backward=Tiles(thread_elements=32, loads="plain", most_steps=16),
    ),
    Row(
        widest=16384,
        forward=Tiles(thread_elements=16, loads="prefetched", warps=4),
        backward=Tiles(thread_elements=16, loads="prefetched", warps=8),
    ),
    Row(
        widest=32768,
        forward=Tiles(thread_elements=16, loads="prefetched", warps=16),
        backward=Tiles(thread_elements=16, loads="prefetched", warps=16),
    ),
)
# Rows that start at odd offsets are moved one element at a time, which takes more registers per element.
PORTABLE_UNALIGNED = (
    Row(
        widest=128,
        forward=Tiles(thread_elements=8, loads="prefetched", most_steps=8),
        backward=Tiles(thread_elements=8, loads="fenced", most_steps=32),
    ),
    Row(
        widest=512,
        forward=Tiles(thread_elements=16, loads="prefetched", most_steps=8),
        backward=Tiles(thread_elements=32, loads="prefetched", most_steps=32),
    ),
    Row(
        widest=2048,
        forward=Tiles(thread_elements=16, loads="prefetched", most_steps=8),
        backward=Tiles(thread_elements=16, loads="prefetched", most_steps=32),
    ),
    Row(
        widest=LONGEST_HELD_ROW,
        forward=Tiles(thread_elements=32, loads="prefetched", most_steps=16),
        backward=Tiles(thread_elements=32, loads="prefetched", most_steps=16),
    ),
    Row(
        widest=16384,
        forward=Tiles(thread_elements=16, loads="prefetched", warps=4),
        backward=Tiles(thread_elements=16, loads="prefetched", warps=4),
    ),
    Row(
        widest=32768,
        forward=Tiles(thread_elements=16, loads="prefetched", warps=8),
        backward=Tiles(thread_elements=16, loads="prefetched", warps=8),
    ),
)


def select_tiles(width: int, vector: int, backward: bool) -> Tiles:
    """`vector` is the number of elements that can be moved as one vector."""
    table = PORTABLE if vector > 1 else PORTABLE_UNALIGNED
    row = next((row for row in table if width <= row.widest), table[-1])
    return row.backward if backward else row.forward
