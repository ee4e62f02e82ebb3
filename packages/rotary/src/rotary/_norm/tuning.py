"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import NamedTuple

from .._common.device import DeviceInfo
from .._rotate.tuning import Tiles


class BackwardTiles(NamedTuple):
    tile_bytes: int
    warps: int
    programs_per_multiprocessor: int
    """Each program leaves a share of the weight's gradient to be summed."""


HOPPER = Tiles(tile_bytes=2048, most_heads=8, warps=2)
HOPPER_BACKWARD = BackwardTiles(tile_bytes=2048, warps=2, programs_per_multiprocessor=12)
# The kernels use next to no shared memory, so these fit any GPU.
PORTABLE = Tiles(tile_bytes=4096, most_heads=4, warps=4)
PORTABLE_BACKWARD = BackwardTiles(tile_bytes=4096, warps=4, programs_per_multiprocessor=4)


def select_tiles(device: DeviceInfo) -> Tiles:
    return HOPPER if device.is_hopper else PORTABLE


def select_backward(device: DeviceInfo) -> BackwardTiles:
    return HOPPER_BACKWARD if device.is_hopper else PORTABLE_BACKWARD
