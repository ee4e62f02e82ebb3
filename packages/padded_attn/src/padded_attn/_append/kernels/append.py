"""Copies new keys and values to their rows of the caches. One program owns BLOCK_HEADS heads of one token."""

import triton
import triton.language as tl

from ..._common.attention.decode.pages import NO_PAGE, UNSPECIALIZED, Pool, find_pages, page_rows


@triton.jit
def _pointers(
    x: tl.tensor, strides: tl.tuple, outer: tl.tensor, row: tl.tensor, head: tl.tensor, feature: tl.tensor
) -> tl.tensor:
    stride_outer, stride_row, stride_head, stride_feature = strides
    x += outer.to(tl.int64) * stride_outer + row.to(tl.int64) * stride_row
    return x + head * stride_head + feature * stride_feature


@triton.jit(do_not_specialize=["cache_seqlens", "stride_length", "tokens", "heads", "capacity", *UNSPECIALIZED])
def append_kernel(
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    k_cache: tl.tensor,
    k_cache_strides: tl.tuple,
    v_cache: tl.tensor,
    v_cache_strides: tl.tuple,
    cache_seqlens: tl.tensor,
    stride_length: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    capacity: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_bits: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each request has `tokens` new ones."""
    tl.static_assert(KEY_SIZE <= BLOCK_SIZE and VALUE_SIZE <= BLOCK_SIZE, "a block must hold a whole head")
    pool = Pool(block_table, table_stride, pages, page_bits)
    request, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    position = tl.load(cache_seqlens + request.to(tl.int64) * stride_length).to(tl.int64) + token
    page = find_pages(pool, request, position, (position >= 0) & (position < capacity))
    if page != NO_PAGE:
        row = page_rows(pool, position)
        head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
        feature = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
        in_key, in_value = (head < heads) & (feature < KEY_SIZE), (head < heads) & (feature < VALUE_SIZE)
        key = tl.load(_pointers(k, k_strides, request, token, head, feature), in_key)
        value = tl.load(_pointers(v, v_strides, request, token, head, feature), in_value)
        tl.store(_pointers(k_cache, k_cache_strides, page, row, head, feature), key, in_key)
        tl.store(_pointers(v_cache, v_cache_strides, page, row, head, feature), value, in_value)
