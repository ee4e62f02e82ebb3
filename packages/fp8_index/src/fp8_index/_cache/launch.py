"""Grids and launches of the quantisers."""

from typing import Any

import torch
from torch import Tensor

from .._common.device import DeviceInfo
from .._common.internals import storage_id
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from .._sparse.cache_format import GROUP_SIZE
from . import packed
from .kernels.quantize import quantize_kernel
from .kernels.write_cache import write_cache_kernel
from .kernels.write_latent_cache import write_latent_cache_kernel
from .latent import as_pages
from .ops import LatentOptions, Options

_ELEMENTS_PER_PROGRAM = 2048


def quantize(recorder: Recorder, x: Tensor, values: Tensor, scales: Tensor, options: Options) -> None:
    check_interpreter("quantize", torch.float8_e4m3fn)
    rows = scales.numel()
    if rows == 0:
        return
    x = flatten_leading(recorder, x, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]
    tile = _tile(x.shape[3])
    recorder.launch(
        quantize_kernel,
        ceil_div(rows, tile["BLOCK_ROWS"]),
        *(x, x.stride(), storable(recorder.device, values), scales, rows, x.shape[1], x.shape[2], int(options.ue8m0)),
        **tile,
    )


def write_cache(
    recorder: Recorder, k: Tensor, k_cache: Tensor, k_s_cache: Tensor | None, slot_mapping: Tensor, options: Options
) -> None:
    check_interpreter("write_cache", torch.float8_e4m3fn)
    recorder.mark_written(k_cache, k_s_cache)
    keys, scales = packed.keys_and_scales(k_cache, k_s_cache)
    tokens, slots = k.shape[0], scales.numel()
    if tokens == 0 or slots == 0:
        return
    tile = _tile(k.shape[1])
    recorder.launch(
        write_cache_kernel,
        ceil_div(tokens, tile["BLOCK_ROWS"]),
        *(k, k.stride(), storable(recorder.device, keys), keys.stride(), scales, scales.stride()),
        *(slot_mapping, slot_mapping.stride(0), tokens, slots, int(options.ue8m0)),
        PAGE_SIZE=keys.shape[1],
        **tile,
    )


def write_latent_cache(
    recorder: Recorder, latent: Tensor, k_rope: Tensor, cache: Tensor, slot_mapping: Tensor, _: LatentOptions
) -> None:
    rounded_to = torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype
    check_interpreter("write_latent_cache", rounded_to, has_loops=False)
    recorder.mark_written(cache)
    pages = as_pages(cache)
    (tokens, latent_size), rope_size, slots = latent.shape, k_rope.shape[1], pages.shape[0] * pages.shape[1]
    if tokens == 0 or slots == 0:
        return
    recorder.launch(
        write_latent_cache_kernel,
        tokens,
        *(latent, latent.stride(), k_rope, k_rope.stride(), pages, pages.stride()),
        *(slot_mapping, slot_mapping.stride(0), slots),
        PAGE_SIZE=pages.shape[1],
        LATENT_SIZE=latent_size,
        ROPE_SIZE=rope_size,
        GROUP_SIZE=GROUP_SIZE,
        BLOCK_LATENT=next_power_of_two(latent_size),
        BLOCK_ROPE=next_power_of_two(rope_size),
        num_warps=1 if latent_size + rope_size <= _ELEMENTS_PER_PROGRAM else 16,
        enable_fp_fusion=False,
    )


def flatten_leading(recorder: Recorder, x: Tensor, last_axis: int) -> Tensor:
    """`x.flatten(0, last_axis)`. Where that is no view, the copy is recorded."""
    flat = x.flatten(0, last_axis)
    return flat if storage_id(flat) == storage_id(x) else recorder.contiguous(x).flatten(0, last_axis)


def _tile(size: int) -> dict[str, Any]:
    block = next_power_of_two(size)
    return {
        "SIZE": size,
        "BLOCK_ROWS": max(_ELEMENTS_PER_PROGRAM // block, 1),
        "BLOCK_SIZE": block,
        "num_warps": 4 if block <= _ELEMENTS_PER_PROGRAM else 16,
        "enable_fp_fusion": False,
    }


def storable(device: DeviceInfo, values: Tensor) -> Tensor:
    # On sm89, Triton converts by way of float16, and so rounds twice.
    converts_exactly = device.has_fp8 and (device.vendor, device.capability) != ("nvidia", (8, 9))
    return values if converts_exactly else values.view(torch.uint8)
