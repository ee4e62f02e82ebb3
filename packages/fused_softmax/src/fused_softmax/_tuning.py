"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import NamedTuple

from ._device import DeviceInfo

LONGEST_HELD_ROW = 8192
"""Rows up to this width stay in registers. Longer ones are read twice, a block at a time."""
STREAMED_BLOCK = 4096
STREAMED_WARPS = 8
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


def select_tiles(device: DeviceInfo, width: int, alignment: int, backward: bool) -> Tiles:
    """`alignment` is the number of elements that can be moved as one vector."""
    table = (HOPPER if alignment > 1 else HOPPER_UNALIGNED) if device.is_hopper else PORTABLE
    row = next((row for row in table if width <= row.widest), table[-1])
    return row.backward if backward else row.forward
