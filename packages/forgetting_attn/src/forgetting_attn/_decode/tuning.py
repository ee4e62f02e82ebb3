"""Tile tables for decoding, measured with `benchmarks/tune_decode.py`."""

from typing import NamedTuple

import torch

from .._common.device import DeviceInfo


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 16
    """More of them shorten the last, partly filled wave, but each has to fill its pipeline and store a result."""
    shortest_split: int = 256
    """In keys. At least one tile."""


# By the larger head size.
HOPPER = {64: DecodeTiles(64, 2, 3), 128: DecodeTiles(64, 4, 3, 6), 256: DecodeTiles(32, 4, 3)}
# These fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {64: DecodeTiles(64, 4, 3), 128: DecodeTiles(64, 4, 2), 256: DecodeTiles(32, 4, 2)}
# Exact float32 products do not run on the tensor cores, and larger tiles spill.
FLOAT32 = {64: DecodeTiles(32, 4, 2), 128: DecodeTiles(32, 8, 2), 256: DecodeTiles(16, 8, 2)}


def select_tiles(device: DeviceInfo, dtype: torch.dtype, width: int) -> DecodeTiles:
    table = FLOAT32 if dtype == torch.float32 else HOPPER if device.is_hopper else PORTABLE
    return table[max(64, width)]
