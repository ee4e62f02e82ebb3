"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import NamedTuple

from ._device import DeviceInfo


class Tiles(NamedTuple):
    tile_bytes: int
    """How much of q or k one program rotates."""
    most_heads: int
    """Heads of one token that a program may take. They share a row of the tables."""
    warps: int


HOPPER = Tiles(4096, 4, 4)
# The kernel uses no shared memory, so this fits any GPU.
PORTABLE = Tiles(4096, 4, 4)


def select_tiles(device: DeviceInfo) -> Tiles:
    return HOPPER if device.is_hopper else PORTABLE
