"""Tile tables for decoding, measured with `benchmarks/tune_decode.py`."""

from typing import NamedTuple

import torch

from .._common.device import DeviceInfo


class DecodeTiles(NamedTuple):
    block_keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 16
    """More of them shorten the last, partly filled wave, but each has to fill its pipeline and store a result."""
    shortest_split: int = 256
    """In keys. At least one tile."""


# By the larger head size.
HOPPER = {
    64: DecodeTiles(block_keys=64, warps=2, stages=3),
    128: DecodeTiles(block_keys=64, warps=4, stages=3, programs_per_multiprocessor=6),
    256: DecodeTiles(block_keys=32, warps=4, stages=3),
}
# These fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {
    64: DecodeTiles(block_keys=64, warps=4, stages=3),
    128: DecodeTiles(block_keys=64, warps=4, stages=2),
    256: DecodeTiles(block_keys=32, warps=4, stages=2),
}
# Exact float32 products do not run on the tensor cores, and larger tiles spill.
FLOAT32 = {
    64: DecodeTiles(block_keys=32, warps=4, stages=2),
    128: DecodeTiles(block_keys=32, warps=8, stages=2),
    256: DecodeTiles(block_keys=16, warps=8, stages=2),
}


def select_tiles(device: DeviceInfo, dtype: torch.dtype, width: int) -> DecodeTiles:
    table = FLOAT32 if dtype == torch.float32 else HOPPER if device.is_hopper else PORTABLE
    return table[width]
