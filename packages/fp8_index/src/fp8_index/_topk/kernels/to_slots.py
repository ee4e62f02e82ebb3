"""Turns selected keys, counted within their request, into rows of the pool. One program owns BLOCK of a row's keys."""

import triton
import triton.language as tl

from ..._score.kernels.schedule import load_count

_BOUNDARIES_AT_ONCE = tl.constexpr(512)


@triton.jit(do_not_specialize=["cu_seqlen_q", "block_offset", "stride_table_request", "requests", "pages", "max_pages"])
def to_slots_kernel(
    keys: tl.tensor,
    k: tl.tensor,
    cu_seqlen_q: tl.tensor,
    stride_boundary: tl.tensor,
    block_offset: tl.tensor,
    stride_table_request: tl.tensor,
    stride_table_page: tl.tensor,
    requests: tl.tensor,
    pages: tl.tensor,
    max_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`keys` is contiguous, and is overwritten. A row that no request owns holds only -1."""
    blocks = tl.cdiv(k, BLOCK)
    row = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    keys += row.to(tl.int64) * k + column
    key = tl.load(keys, column < k, -1)

    # A row belongs to the first request that ends after it, even where boundaries go backwards.
    request = requests
    for first in tl.range(0, requests, _BOUNDARIES_AT_ONCE, num_stages=1):
        candidate = first + tl.arange(0, _BOUNDARIES_AT_ONCE)
        end_row = load_count(cu_seqlen_q, stride_boundary, candidate + 1, candidate < requests)
        request = tl.minimum(request, tl.min(tl.where(end_row > row, candidate, requests), 0))

    entry = key // PAGE_SIZE
    page_ids = block_offset + request.to(tl.int64) * stride_table_request + entry.to(tl.int64) * stride_table_page
    page = tl.load(page_ids, (key >= 0) & (entry < max_pages) & (request < requests), -1)
    in_pool = (page >= 0) & (page < pages)
    tl.store(keys, tl.where(in_pool, page.to(tl.int32) * PAGE_SIZE + key % PAGE_SIZE, -1), column < k)
