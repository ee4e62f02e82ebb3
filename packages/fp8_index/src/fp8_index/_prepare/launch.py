"""Grids and launches of `prepare_queries` and `prepare_keys`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache import packed
from .._cache.launch import storable
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from .kernels.prepare_keys import prepare_keys_kernel
from .kernels.prepare_queries import prepare_queries_kernel
from .ops import KeyOptions, QueryOptions

_QUERY_ELEMENTS_PER_PROGRAM = 2048
# A token has one key, so small tiles are needed to fill the GPU.
_KEY_ELEMENTS_PER_PROGRAM = 512


class Config(NamedTuple):
    """What a kernel is compiled for."""

    size: int
    pairs: int
    """Of features that are rotated."""
    interleaved: bool
    hadamard_stages: int
    block_rows: int
    block_size: int


def prepare_queries(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("prepare_queries", torch.float8_e4m3fn)
    q, weights, cos, sin, values, q_s, options = arguments
    if q_s.numel() == 0:
        return
    tokens, heads, size = q.shape
    tile = _tile(size, cos, options, min(_QUERY_ELEMENTS_PER_PROGRAM, next_power_of_two(heads) * size))
    recorder.launch(
        prepare_queries_kernel,
        tokens * ceil_div(heads, tile["CONFIG"].block_rows),
        *(q, q.stride(), weights, weights.stride(), (cos, *cos.stride()), (sin, *sin.stride())),
        *(storable(recorder.device, values), q_s, heads, int(options.ue8m0)),
        **tile,
    )


def prepare_keys(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("prepare_keys", torch.float8_e4m3fn)
    k, norm_weight, norm_bias, cos, sin, k_cache, k_s_cache, slot_mapping, options = arguments
    recorder.mark_written(k_cache, k_s_cache)
    keys, scales = packed.keys_and_scales(k_cache, k_s_cache)
    (tokens, size), slots = k.shape, scales.numel()
    if tokens == 0 or slots == 0:
        return
    tile = _tile(size, cos, options, _KEY_ELEMENTS_PER_PROGRAM)
    recorder.launch(
        prepare_keys_kernel,
        ceil_div(tokens, tile["CONFIG"].block_rows),
        *(k, k.stride(), norm_weight, norm_weight.stride(0), norm_bias, norm_bias.stride(0)),
        *((cos, *cos.stride()), (sin, *sin.stride())),
        *(storable(recorder.device, keys), keys.stride(), scales, scales.stride()),
        *(slot_mapping, slot_mapping.stride(0), tokens, slots, float(options.eps), int(options.ue8m0)),
        PAGE_SIZE=keys.shape[1],
        **tile,
    )


def _tile(size: int, cos: Tensor, options: QueryOptions | KeyOptions, elements: int) -> dict[str, Any]:
    block = next_power_of_two(size)
    rows = next_power_of_two(elements // block)
    stages = block.bit_length() - 1 if options.hadamard else 0
    return {
        "CONFIG": Config(size, cos.shape[1], options.interleaved, stages, rows, block),
        "num_warps": min(max(rows * block // 512, 1), 16),
        "enable_fp_fusion": False,
    }
