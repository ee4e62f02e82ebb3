"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide the workspace's block of 128 tokens."""

from typing import NamedTuple

import torch

from ._device import DeviceInfo


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    optimistic: bool = False
    """Forward pass in bf16 only: try the softmax without a running maximum first."""


# Each table is keyed by the larger of the two padded head sizes, from 64 up.
HOPPER_FORWARD = {
    64: Tiles(64, 128, 4, 2, tma=True, optimistic=True),
    128: Tiles(128, 128, 8, 3, tma=True, optimistic=True),
    256: Tiles(128, 64, 8, 2, tma=True, optimistic=True),
}
HOPPER_GRAD_QUERIES = {
    64: Tiles(64, 64, 4, 3, tma=True),
    128: Tiles(64, 64, 4, 2, tma=True),
    256: Tiles(64, 32, 4, 2, tma=True),
}
HOPPER_GRAD_KEYS = {
    64: Tiles(64, 64, 4, 2, tma=True),
    128: Tiles(64, 64, 4, 2, tma=True),
    256: Tiles(32, 64, 8, 2, tma=True),
}
# For all three kernels on any other GPU. They fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 32, 4, 1)}
# Exact float32 products do not run on the tensor cores, and larger tiles spill.
FLOAT32 = {64: Tiles(32, 32, 4, 1), 128: Tiles(32, 32, 8, 1), 256: Tiles(16, 16, 8, 1)}


def select_forward(device: DeviceInfo, dtype: torch.dtype, width: int) -> Tiles:
    return _select(HOPPER_FORWARD, device, dtype, width)


def select_grad_queries(device: DeviceInfo, dtype: torch.dtype, width: int) -> Tiles:
    return _select(HOPPER_GRAD_QUERIES, device, dtype, width)


def select_grad_keys(device: DeviceInfo, dtype: torch.dtype, width: int) -> Tiles:
    return _select(HOPPER_GRAD_KEYS, device, dtype, width)


def _select(hopper: dict[int, Tiles], device: DeviceInfo, dtype: torch.dtype, width: int) -> Tiles:
    table = FLOAT32 if dtype == torch.float32 else hopper if device.is_hopper else PORTABLE
    return table[max(width, 64)]
