"""Finds the queries and keys of the scoring in memory. `CONFIG` is a `launch.Config`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Queries(NamedTuple):
    """Flat, because Triton 3.6 loses a nested tuple's strides of 1 in the control flow of `score_share`."""

    q: Any
    stride_row: int
    stride_head: int
    stride_feature: int
    q_s: Any
    stride_weight_row: int
    stride_weight_head: int


class PageTable(NamedTuple):
    """One request's."""

    page_ids: tl.tensor
    stride: tl.tensor
    max_pages: tl.tensor
    pages_in_pool: tl.tensor
    keys: tl.tensor


@triton.jit
def load_queries(
    queries: Queries, row: tl.tensor, head: tl.tensor, feature: tl.tensor, end_row: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    offset = row.to(tl.int64) * queries.stride_row + head.to(tl.int64) * queries.stride_head
    q = queries.q + (offset + feature.to(tl.int64) * queries.stride_feature)
    return tl.load(q, (row < end_row) & (head < CONFIG.heads), 0.0)


@triton.jit
def load_weights(
    queries: Queries, row: tl.tensor, head: tl.tensor, end_row: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    q_s = queries.q_s + (row.to(tl.int64) * queries.stride_weight_row + head.to(tl.int64) * queries.stride_weight_head)
    return tl.load(q_s, (row < end_row) & (head < CONFIG.heads), 0.0)


@triton.jit
def load_page(table: PageTable, entry: tl.tensor) -> tl.tensor:
    return tl.load(table.page_ids + entry.to(tl.int64) * table.stride, entry < table.max_pages, -1)


@triton.jit
def load_pages(table: PageTable, block: tl.tensor, lane: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The page id of a block of keys, or of each of its keys if it spans several. It is -1 past the table's end."""
    tl.static_assert(CONFIG.page_size & (CONFIG.page_size - 1) == 0, "pages and blocks must divide one another")
    if CONFIG.page_size == 0:
        page = block
    else:
        if CONFIG.block_keys <= CONFIG.page_size:
            entry = block // (CONFIG.page_size // CONFIG.block_keys)
        else:
            entry = block * (CONFIG.block_keys // CONFIG.page_size) + lane // CONFIG.page_size
        page = load_page(table, entry)
    return page


@triton.jit
def locate_keys(
    cache: tl.tuple, table: PageTable, page: tl.tensor, block: tl.tensor, lane: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the first feature and to the scale of each key in a block, and which of them lie in the pool.

    The others point to keys that do, unless the pool is empty.
    """
    k_cache, k_s_cache = cache
    first_key = block * CONFIG.block_keys
    if CONFIG.page_size == 0:
        in_pool = first_key + lane < table.keys
        slot = tl.minimum(first_key + lane, table.keys - 1).to(tl.int64)
    else:
        in_pool = (page >= 0) & (page < table.pages_in_pool)
        page = tl.where(in_pool, page, 0).to(tl.int64)
        in_pool, _ = tl.broadcast(in_pool, lane)
        slot = (lane % CONFIG.page_size).to(tl.int64)
        if CONFIG.block_keys < CONFIG.page_size:
            slot += first_key % CONFIG.page_size
        k_cache += page * CONFIG.stride_key_page
        k_s_cache += page * CONFIG.stride_scale_page
    return k_cache + slot * CONFIG.stride_key, k_s_cache + slot * CONFIG.stride_scale, in_pool
