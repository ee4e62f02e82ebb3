"""Grids and launches of the quantisers."""

from typing import Any

import torch
from torch import Tensor

from .._common.device import device_info, on_device
from .._score.launch import power_of_two
from .kernels.quantize import quantize_kernel
from .kernels.write_cache import write_cache_kernel

_ELEMENTS_PER_PROGRAM = 2048


def quantize(x: Tensor, ue8m0: bool, values: Tensor, scales: Tensor) -> None:
    rows = scales.numel()
    if rows == 0:
        return
    x = x.flatten(0, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]
    options = _tile_options(x.shape[3])
    with on_device(x.device):
        quantize_kernel[(-(-rows // options["BLOCK_ROWS"]),)](
            x, x.stride(), _storable(values), scales, rows, x.shape[1], x.shape[2], int(ue8m0), **options
        )


def write_cache(k: Tensor, k_cache: Tensor, k_s_cache: Tensor, slot_mapping: Tensor, ue8m0: bool) -> None:
    tokens, slots = k.shape[0], k_s_cache.numel()
    if tokens == 0 or slots == 0:
        return
    options = _tile_options(k.shape[1])
    with on_device(k.device):
        write_cache_kernel[(-(-tokens // options["BLOCK_ROWS"]),)](
            *(k, k.stride(), _storable(k_cache), k_cache.stride(), k_s_cache, k_s_cache.stride()),
            *(slot_mapping, slot_mapping.stride(0), tokens, slots, int(ue8m0)),
            PAGE_SIZE=k_cache.shape[1],
            **options,
        )


def _tile_options(size: int) -> dict[str, Any]:
    block = power_of_two(size)
    return {
        "SIZE": size,
        "BLOCK_ROWS": max(_ELEMENTS_PER_PROGRAM // block, 1),
        "BLOCK_SIZE": block,
        "num_warps": 4 if block <= _ELEMENTS_PER_PROGRAM else 16,
        "enable_fp_fusion": False,
    }


def _storable(values: Tensor) -> Tensor:
    device = device_info(values.device)
    # On sm89, Triton converts by way of float16, and so rounds twice.
    converts_exactly = device.has_fp8 and (device.vendor, device.capability) != ("nvidia", (8, 9))
    return values if converts_exactly else values.view(torch.uint8)
