"""Normalises, rotates and quantises keys, and stores each in its slot. One program owns CONFIG.block_rows keys."""

import triton
import triton.language as tl

from ..._cache.kernels.quantize import quantize_rows
from ..._cache.kernels.write_cache import store_keys
from .features import transform


@triton.jit(do_not_specialize=["slot_mapping", "stride_slot", "tokens", "slots", "ue8m0"])
def prepare_keys_kernel(
    k: tl.tensor,
    strides: tl.tuple,
    norm_weight: tl.tensor,
    stride_weight: tl.tensor,
    norm_bias: tl.tensor,
    stride_bias: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    k_cache: tl.tensor,
    key_strides: tl.tuple,
    k_s_cache: tl.tensor,
    scale_strides: tl.tuple,
    slot_mapping: tl.tensor,
    stride_slot: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    ue8m0: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    tl.static_assert(CONFIG.size <= CONFIG.block_size, "a block must hold a whole key, to find its mean and scale")
    token = tl.program_id(0).to(tl.int64) * CONFIG.block_rows + tl.arange(0, CONFIG.block_rows)
    feature = tl.arange(0, CONFIG.block_size).to(tl.int64)[None, :]
    is_token, is_feature = (token < tokens)[:, None], feature < CONFIG.size
    slot = tl.load(slot_mapping + token * stride_slot, token < tokens, -1).to(tl.int64)
    x = tl.load(k + token[:, None] * strides[0] + feature * strides[1], is_token & is_feature, 0.0).to(tl.float32)
    weight = tl.load(norm_weight + feature * stride_weight, is_feature, 0.0).to(tl.float32)
    bias = tl.load(norm_bias + feature * stride_bias, is_feature, 0.0).to(tl.float32)

    x = tl.where(is_feature, x - tl.sum(x, 1, keep_dims=True) / CONFIG.size, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / CONFIG.size + eps) * weight + bias
    scaled, scale = quantize_rows(transform(x, cos, sin, token[:, None], is_token, CONFIG), ue8m0)
    store_keys(scaled, scale, k_cache, key_strides, k_s_cache, scale_strides, slot, slots, PAGE_SIZE, CONFIG.size)
