"""Stores a token's latent and rotary features in its slot, as floats or as the engines' FP8 row.

One program owns one token.
"""

import triton
import triton.language as tl

from .e4m3 import store_e4m3
from .quantize import quantize_rows


@triton.jit
def _load(row: tl.tensor, stride: tl.tensor, feature: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(row + feature.to(tl.int64) * stride, feature < SIZE, 0.0).to(tl.float32)


@triton.jit
def _store_bytes(start: tl.tensor, stride: tl.tensor, bits: tl.tensor, in_pool: tl.tensor) -> None:
    """Byte by byte, so that a row may lie at any address."""
    BYTES: tl.constexpr = bits.dtype.primitive_bitwidth // 8
    byte = tl.arange(0, BYTES)[None, :]
    offset = tl.arange(0, bits.shape[0])[:, None] * BYTES + byte
    tl.store(start + offset.to(tl.int64) * stride, (bits[:, None] >> 8 * byte).to(tl.uint8), in_pool)


@triton.jit(do_not_specialize=["slot_mapping", "stride_slot", "slots"])
def write_latent_cache_kernel(
    latent: tl.tensor,
    latent_strides: tl.tuple,
    k_rope: tl.tensor,
    rope_strides: tl.tuple,
    cache: tl.tensor,
    cache_strides: tl.tuple,
    slot_mapping: tl.tensor,
    stride_slot: tl.tensor,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    stride_page, stride_place, stride = cache_strides
    token = tl.program_id(0).to(tl.int64)
    feature, rope_feature = tl.arange(0, BLOCK_LATENT), tl.arange(0, BLOCK_ROPE)
    slot = tl.load(slot_mapping + token * stride_slot).to(tl.int64)
    values = _load(latent + token * latent_strides[0], latent_strides[1], feature, LATENT_SIZE)
    rope = _load(k_rope + token * rope_strides[0], rope_strides[1], rope_feature, ROPE_SIZE)
    in_pool = (slot >= 0) & (slot < slots)
    row = cache + (slot // PAGE_SIZE * stride_page + slot % PAGE_SIZE * stride_place)
    rest = row + tl.cast(stride, tl.int64) * LATENT_SIZE
    if cache.dtype.element_ty == tl.uint8:
        tl.static_assert((LATENT_SIZE == BLOCK_LATENT) & (ROPE_SIZE == BLOCK_ROPE), "an FP8 row is stored unmasked")
        GROUPS: tl.constexpr = LATENT_SIZE // GROUP_SIZE
        scaled, scales = quantize_rows(tl.reshape(values, (GROUPS, GROUP_SIZE)), 0)
        store_e4m3(row + feature.to(tl.int64) * stride, tl.reshape(scaled, (LATENT_SIZE,)), in_pool)
        _store_bytes(rest, stride, scales.to(tl.int32, bitcast=True), in_pool)
        rope_bits = rope.to(tl.bfloat16).to(tl.int16, bitcast=True)
        _store_bytes(rest + tl.cast(stride, tl.int64) * (4 * GROUPS), stride, rope_bits, in_pool)
    else:
        dtype: tl.constexpr = cache.dtype.element_ty
        tl.store(row + feature.to(tl.int64) * stride, values.to(dtype), in_pool & (feature < LATENT_SIZE))
        tl.store(rest + rope_feature.to(tl.int64) * stride, rope.to(dtype), in_pool & (rope_feature < ROPE_SIZE))
