"""Finds the queries and keys of the scoring in memory. `SPEC` is a `_launch.Spec`.

`queries` is (q, *strides, q_s, *strides). `table` is (page ids, their stride, their number, pages in the pool, keys).
"""

import triton
import triton.language as tl


@triton.jit
def load_queries(
    queries: tl.tuple, row: tl.tensor, head: tl.tensor, feature: tl.tensor, end_row: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    q, stride_row, stride_head, stride_feature, _, _, _ = queries
    q += row.to(tl.int64) * stride_row + head.to(tl.int64) * stride_head + feature.to(tl.int64) * stride_feature
    return tl.load(q, (row < end_row) & (head < SPEC.heads), 0.0)


@triton.jit
def load_weights(
    queries: tl.tuple, row: tl.tensor, head: tl.tensor, end_row: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    _, _, _, _, q_s, stride_row, stride_head = queries
    q_s += row.to(tl.int64) * stride_row + head.to(tl.int64) * stride_head
    return tl.load(q_s, (row < end_row) & (head < SPEC.heads), 0.0)


@triton.jit
def load_pages(table: tl.tuple, block: tl.tensor, lane: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The page id of a block of keys, or of each of its keys if it spans several. It is -1 past the table's end."""
    page_ids, stride, max_pages, _, _ = table
    if SPEC.page_size == 0:
        page = block
    else:
        if SPEC.block_keys <= SPEC.page_size:
            entry = block // (SPEC.page_size // SPEC.block_keys)
        else:
            entry = block * (SPEC.block_keys // SPEC.page_size) + lane // SPEC.page_size
        page = tl.load(page_ids + entry.to(tl.int64) * stride, entry < max_pages, -1)
    return page


@triton.jit
def locate_keys(
    cache: tl.tuple, table: tl.tuple, page: tl.tensor, block: tl.tensor, lane: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the first feature and to the scale of each key in a block, and which of them lie in the pool.

    The others point to keys that do, unless the pool is empty.
    """
    k_cache, k_s_cache = cache
    _, _, _, pages, keys = table
    first_key = block * SPEC.block_keys
    if SPEC.page_size == 0:
        in_pool = first_key + lane < keys
        slot = tl.minimum(first_key + lane, keys - 1).to(tl.int64)
    else:
        in_pool = (page >= 0) & (page < pages)
        page = tl.where(in_pool, page, 0).to(tl.int64)
        in_pool, _ = tl.broadcast(in_pool, lane)
        slot = (lane % SPEC.page_size).to(tl.int64)
        if SPEC.block_keys < SPEC.page_size:
            slot += first_key % SPEC.page_size
        k_cache += page * SPEC.stride_key_page
        k_s_cache += page * SPEC.stride_scale_page
    return k_cache + slot * SPEC.stride_key, k_s_cache + slot * SPEC.stride_scale, in_pool
