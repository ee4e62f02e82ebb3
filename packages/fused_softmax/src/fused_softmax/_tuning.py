"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import NamedTuple

from ._device import DeviceInfo

LONGEST_HELD_ROW = 8192
"""Rows up to this width stay in registers. Longer ones are read twice, a block at a time."""
WIDEST_FENCED_GRADIENT = 64
"""Up to this width the backward pass always has `Tiles.fence`. Otherwise ptxas loads a tile one part at a time."""


class Tiles(NamedTuple):
    thread_elements: int
    """The most elements of a tile that one thread holds. It sets the rows of a tile, or the warps of a wide row."""
    warps: int
    """The fewest warps of a program."""
    most_steps: int
    """The most tiles in one program's walk. A longer walk reads the bias, or writes its gradient, less often."""
    stages: int
    """Above 1, later steps' loads are started early, through shared memory."""
    prefetch: bool = False
    """Whether each step asks L2 for the next step's rows. Unlike staging, it works at any alignment. NVIDIA only."""
    fence: bool = False
    """Whether all of a step's loads must be issued before any is used, which takes registers. Needs one stage."""
    narrowest_chunk: int = 32
    """A row may be held as 3 or 5 chunks of at least this many columns, which leaves fewer lanes idle than one."""


class Row(NamedTuple):
    widest: int
    forward: Tiles
    backward: Tiles


HOPPER = (
    Row(64, Tiles(16, 1, 4, 1), Tiles(16, 1, 64, 1)),
    Row(256, Tiles(32, 1, 2, 1, fence=True), Tiles(16, 1, 64, 1, fence=True)),
    Row(512, Tiles(24, 1, 2, 1), Tiles(12, 1, 128, 1)),
    Row(768, Tiles(24, 1, 8, 1), Tiles(12, 1, 64, 1)),
    Row(LONGEST_HELD_ROW, Tiles(32, 1, 16, 1), Tiles(32, 1, 64, 1)),
)
# Rows that start at odd offsets are moved one element at a time, which takes more registers per element.
HOPPER_UNALIGNED = (
    Row(256, Tiles(10, 1, 8, 1, prefetch=True), Tiles(20, 1, 64, 1)),
    Row(320, Tiles(10, 1, 8, 1, prefetch=True, fence=True), Tiles(40, 1, 64, 1)),
    Row(LONGEST_HELD_ROW, Tiles(20, 1, 8, 1), Tiles(20, 1, 64, 1)),
)
# With one stage, shared memory holds little more than the warps' partial sums, so this fits any GPU.
PORTABLE = (Row(LONGEST_HELD_ROW, Tiles(16, 1, 8, 1), Tiles(16, 1, 32, 1)),)
# On any GPU, for rows that are read twice, in blocks of `thread_elements` per thread. With more than four blocks to a
# row, the last one's empty lanes are under a fifth of the work. The last row serves every greater width too.
STREAMED = (
    Row(16384, Tiles(16, 4, 1, 1), Tiles(16, 4, 1, 1)),
    Row(32768, Tiles(16, 8, 1, 1), Tiles(16, 8, 1, 1)),
)
STREAMED_UNALIGNED = (
    Row(16384, Tiles(8, 8, 1, 1), Tiles(8, 8, 1, 1)),
    Row(32768, Tiles(8, 16, 1, 1), Tiles(8, 16, 1, 1)),
)


def select_tiles(device: DeviceInfo, width: int, alignment: int, backward: bool) -> Tiles:
    """`alignment` is the number of elements that can be moved as one vector."""
    table: tuple[Row, ...] = PORTABLE
    if width > LONGEST_HELD_ROW:
        table = STREAMED if alignment > 1 else STREAMED_UNALIGNED
    elif device.is_hopper:
        table = HOPPER if alignment > 1 else HOPPER_UNALIGNED
    row = next((row for row in table if width <= row.widest), table[-1])
    return row.backward if backward else row.forward
