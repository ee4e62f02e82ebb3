"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import Literal, NamedTuple, TypeAlias

from .._common.device import DeviceInfo

Work: TypeAlias = Literal["whole", "partial", "positions", "norm"]
"""Rotating all that is read, rotating some and copying the rest, looking the angles up, or normalising first."""


class Tiles(NamedTuple):
    tile_bytes: int
    """How much of q or k one program rotates, counting each head as the next power of two."""
    most_heads: int
    """Heads of one token that a program may take. They share a row of the tables."""
    warps: int


class BackwardTiles(NamedTuple):
    tile_bytes: int
    warps: int
    programs_per_multiprocessor: int
    """Each program leaves a share of the weight's gradient to be summed."""


HOPPER: dict[Work, Tiles] = {
    "whole": Tiles(2048, 4, 4),
    "partial": Tiles(4096, 8, 4),
    "positions": Tiles(4096, 8, 4),
    "norm": Tiles(2048, 8, 2),
}
HOPPER_BACKWARD = BackwardTiles(2048, 2, 12)
# The kernels use next to no shared memory, so these fit any GPU.
PORTABLE = Tiles(4096, 4, 4)
PORTABLE_BACKWARD = BackwardTiles(4096, 4, 4)


def select_tiles(device: DeviceInfo, work: Work) -> Tiles:
    return HOPPER[work] if device.is_hopper else PORTABLE


def select_backward(device: DeviceInfo) -> BackwardTiles:
    return HOPPER_BACKWARD if device.is_hopper else PORTABLE_BACKWARD
