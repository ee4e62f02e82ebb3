"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import Literal, NamedTuple, TypeAlias

from .._common.device import DeviceInfo

Work: TypeAlias = Literal["whole", "partial", "positions"]
"""Rotating all that is read, rotating some and copying the rest, or looking the angles up."""


class Tiles(NamedTuple):
    tile_bytes: int
    """How much of q or k one program rotates, counting each head as the next power of two."""
    most_heads: int
    """Heads of one token that a program may take. They share a row of the tables."""
    warps: int


HOPPER: dict[Work, Tiles] = {
    "whole": Tiles(tile_bytes=2048, most_heads=4, warps=4),
    "partial": Tiles(tile_bytes=4096, most_heads=8, warps=4),
    "positions": Tiles(tile_bytes=4096, most_heads=8, warps=4),
}
# The kernel uses next to no shared memory, so this fits any GPU.
PORTABLE = Tiles(tile_bytes=4096, most_heads=4, warps=4)


def select_tiles(device: DeviceInfo, work: Work) -> Tiles:
    return HOPPER[work] if device.is_hopper else PORTABLE
