"""Quantises keys as `quantize.py` does, and stores each in its slot. One program owns BLOCK_ROWS keys."""

import triton
import triton.language as tl

from .e4m3 import store_e4m3
from .quantize import quantize_rows


@triton.jit
def store_keys(
    scaled: tl.tensor,
    scale: tl.tensor,
    k_cache: tl.tensor,
    key_strides: tl.tuple,
    k_s_cache: tl.tensor,
    scale_strides: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Store what `quantize_rows` gave. A slot outside the pool is skipped."""
    stride_key_page, stride_key, stride_key_feature = key_strides
    stride_scale_page, stride_scale = scale_strides
    feature = tl.arange(0, scaled.shape[1]).to(tl.int64)[None, :]
    in_pool = (slot >= 0) & (slot < slots)
    page, place = slot // PAGE_SIZE, slot % PAGE_SIZE
    k_cache += page * stride_key_page + place * stride_key
    store_e4m3(k_cache[:, None] + feature * stride_key_feature, scaled, in_pool[:, None] & (feature < SIZE))
    tl.store(k_s_cache + page * stride_scale_page + place * stride_scale, scale, in_pool)


@triton.jit(do_not_specialize=["slot_mapping", "stride_slot", "tokens", "slots", "ue8m0"])
def write_cache_kernel(
    k: tl.tensor,
    strides: tl.tuple,
    k_cache: tl.tensor,
    key_strides: tl.tuple,
    k_s_cache: tl.tensor,
    scale_strides: tl.tuple,
    slot_mapping: tl.tensor,
    stride_slot: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    ue8m0: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tl.static_assert(SIZE <= BLOCK_SIZE, "a block must hold a whole key, to find its scale")
    stride_token, stride_feature = strides
    token = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    feature = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    slot = tl.load(slot_mapping + token * stride_slot, token < tokens, -1).to(tl.int64)
    key = tl.load(
        k + token[:, None] * stride_token + feature * stride_feature, (token < tokens)[:, None] & (feature < SIZE), 0.0
    )
    scaled, scale = quantize_rows(key.to(tl.float32), ue8m0)
    store_keys(scaled, scale, k_cache, key_strides, k_s_cache, scale_strides, slot, slots, PAGE_SIZE, SIZE)
