"""score[m, n] = k_s[n] * sum_h q_s[m, h] * relu(q[m, h] . k[n]), for the keys that row m sees.

One program owns a stretch of the line of steps that `schedule.py` describes. A step's matmul has a row per key and a
column per query and head. That way round, a thread holds many heads of one score and adds them up by itself, and a NaN
in a key that is not seen stays in a row that is not stored.
"""

import triton
import triton.language as tl

from .e4m3 import as_matmul_operand
from .schedule import (
    SETUP_STEPS,
    count_rows_past_window,
    load_boundary,
    load_count,
    load_keys_and_steps,
    locate_step,
    measure_line,
)


@triton.jit
def _load_queries(
    queries: tl.tuple,
    first_row: tl.tensor,
    end_row: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    q, stride_row, stride_head, stride_feature, q_s, stride_scale_row, stride_scale_head = queries
    column = tl.arange(0, BLOCK_QUERIES * BLOCK_HEADS)
    row = (first_row + column // BLOCK_HEADS).to(tl.int64)
    head = (column % BLOCK_HEADS).to(tl.int64)
    feature = tl.arange(0, HEAD_SIZE).to(tl.int64)
    live = (row < end_row) & (head < HEADS)
    q += (row * stride_row + head * stride_head)[:, None] + feature[None, :] * stride_feature
    weights = tl.load(q_s + row * stride_scale_row + head * stride_scale_head, live, 0.0)
    return as_matmul_operand(tl.load(q, live[:, None], 0.0)), weights


@triton.jit
def _load_keys(
    cache: tl.tuple,
    table: tl.tuple,
    first_key: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of keys, their scales, and which of them lie in a page of the pool."""
    k_cache, k_s_cache = cache
    page_ids, id_stride, max_pages, pages = table
    lane = tl.arange(0, BLOCK_KEYS)
    if BLOCK_KEYS <= PAGE_SIZE:
        entry = first_key // PAGE_SIZE
    else:
        entry = first_key // PAGE_SIZE + lane // PAGE_SIZE
    slot = (lane % PAGE_SIZE).to(tl.int64)
    if BLOCK_KEYS < PAGE_SIZE:
        slot += first_key % PAGE_SIZE
    listed = entry < max_pages
    page = tl.load(page_ids + tl.cast(entry, tl.int64) * id_stride, listed)
    in_pool = tl.broadcast_to(listed & (page >= 0) & (page < pages), (BLOCK_KEYS,))
    page = page.to(tl.int64)

    feature = tl.arange(0, HEAD_SIZE).to(tl.int64)
    within_page = slot[:, None] * KEY_STRIDES[1] + feature[None, :] * KEY_STRIDES[2]
    if PAGE_SIZE * KEY_STRIDES[1] + HEAD_SIZE * KEY_STRIDES[2] < 2**31:
        within_page = within_page.to(tl.int32)
    page_start = tl.broadcast_to(k_cache + page * KEY_STRIDES[0], (BLOCK_KEYS,))
    keys = tl.load(page_start[:, None] + within_page, in_pool[:, None])
    scales = tl.load(k_s_cache + page * SCALE_STRIDES[0] + slot * SCALE_STRIDES[1], in_pool)
    return as_matmul_operand(keys), scales, in_pool


@triton.jit
def _load_flat_keys(
    cache: tl.tuple,
    keys: tl.tensor,
    first_key: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`_load_keys` for a cache that is one page of any size."""
    k_cache, k_s_cache = cache
    key = first_key + tl.arange(0, BLOCK_KEYS)
    exists = key < keys
    key, feature = key.to(tl.int64), tl.arange(0, HEAD_SIZE).to(tl.int64)
    k = tl.load(k_cache + key[:, None] * KEY_STRIDES[1] + feature[None, :] * KEY_STRIDES[2], exists[:, None])
    return as_matmul_operand(k), tl.load(k_s_cache + key * SCALE_STRIDES[1], exists), exists


@triton.jit
def _sum_heads(
    terms: tl.tensor, BLOCK_QUERIES: tl.constexpr, BLOCK_HEADS: tl.constexpr, SPLIT_SUM: tl.constexpr
) -> tl.tensor:
    """Add up each query's columns.

    Of every eight columns of a matmul's result, four threads hold two each. A plain sum has all four compute every
    total. With SPLIT_SUM each adds up its own, and the splits then bring the four parts of a total to one thread.
    """
    BLOCK_KEYS: tl.constexpr = terms.shape[0]
    if SPLIT_SUM:
        by_thread = tl.permute(tl.reshape(terms, (BLOCK_KEYS, BLOCK_QUERIES, BLOCK_HEADS // 8, 4, 2)), (0, 1, 3, 2, 4))
        parts = tl.sum(tl.reshape(by_thread, (BLOCK_KEYS, BLOCK_QUERIES, 2, 2, BLOCK_HEADS // 4)), 4)
        even, odd = tl.split(parts)
        first, second = tl.split(even + odd)
        total = first + second
    else:
        total = tl.sum(tl.reshape(terms, (BLOCK_KEYS, BLOCK_QUERIES, BLOCK_HEADS)), 2)
    return total


@triton.jit
def _count_seen(visibility: tl.tuple, request: tl.tensor, keys: tl.tensor, later_queries: tl.tensor) -> tl.tensor:
    """How many of a request's keys a query sees, given how many of its queries come after that one."""
    causal, token_counts, stride, compress_ratio = visibility
    tokens = load_count(token_counts, stride, request, causal != 0)
    return tl.where(causal != 0, tl.minimum(tl.maximum(tokens - later_queries, 0) // compress_ratio, keys), keys)


@triton.jit
def _zero_counts(row_k_seqlens: tl.tensor, first_row: tl.tensor, end_row: tl.tensor) -> None:
    BLOCK_ROWS: tl.constexpr = 128
    for first in range(first_row + tl.program_id(0) * BLOCK_ROWS, end_row, tl.num_programs(0) * BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS)
        tl.store(row_k_seqlens + row, 0, row < end_row)


@triton.jit(
    do_not_specialize=[
        "cu_seqlen_q",
        "k_seqlens",
        "token_counts",
        "block_offset",
        "row_starts",
        "row_ends",
        "earlier_rows",
        "later_rows",
        "unscored",
        "stride_table_request",
        "rows",
        "width",
        "requests",
        "pages",
        "max_pages",
        "causal",
        "compress_ratio",
        "fewest_steps",
    ],
)
def score_kernel(
    queries: tl.tuple,
    cache: tl.tuple,
    cu_seqlen_q: tl.tensor,
    k_seqlens: tl.tensor,
    token_counts: tl.tensor,
    block_offset: tl.tensor,
    row_starts: tl.tensor,
    row_ends: tl.tensor,
    index_strides: tl.tuple,
    stride_table_request: tl.tensor,
    scores: tl.tensor,
    row_k_seqlens: tl.tensor,
    rows: tl.tensor,
    earlier_rows: tl.tensor,
    later_rows: tl.tensor,
    unscored: tl.tensor,
    width: tl.tensor,
    requests: tl.tensor,
    pages: tl.tensor,
    max_pages: tl.tensor,
    causal: tl.tensor,
    compress_ratio: tl.tensor,
    fewest_steps: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT_SUM: tl.constexpr,
) -> None:
    """`queries` is (q, *strides, q_s, *strides), and `index_strides` has each index tensor's last stride.

    A tile whose rows see at most `unscored` keys is skipped. If `row_ends` is a tensor, it and `row_starts` give each
    row's range of keys, in place of the causal rule. A PAGE_SIZE of 0 means flat keys, and no page table.

    `queries` is flat because Triton 3.6 loses a nested tuple's strides of 1 in this control flow.
    """
    batch = (cu_seqlen_q, index_strides[0], k_seqlens, index_strides[1], requests, rows, width, earlier_rows)
    visibility = (causal, token_counts, index_strides[2], compress_ratio)

    # Take a share of the steps.
    first_owned_row = load_boundary(batch, 0)
    total_steps, end_owned_row = measure_line(batch, first_owned_row, BLOCK_QUERIES, BLOCK_KEYS, BLOCK_REQUESTS)
    _zero_counts(row_k_seqlens, 0, first_owned_row)
    _zero_counts(row_k_seqlens, end_owned_row, rows)
    share = tl.maximum(tl.cdiv(total_steps, tl.num_programs(0)), fewest_steps)
    position = tl.program_id(0) * share
    if position >= total_steps:
        return
    steps_left = tl.minimum(share, total_steps - position).to(tl.int32)
    request, start_row, tile, step = locate_step(
        batch, first_owned_row, position, BLOCK_QUERIES, BLOCK_KEYS, BLOCK_REQUESTS
    )

    while (steps_left > 0) & (request < requests):
        end_row = tl.maximum(load_boundary(batch, request + 1), start_row)
        keys, tile_steps = load_keys_and_steps(batch, request, BLOCK_KEYS)
        tiles = tl.cdiv(end_row - start_row, BLOCK_QUERIES)
        if tile < tiles:
            # Find what the rows see. The last queries see the most and go first, so the launch ends on light work.
            first_row = start_row + (tiles - 1 - tile) * BLOCK_QUERIES
            row = first_row + tl.arange(0, BLOCK_QUERIES)
            if row_ends.dtype.is_ptr():
                seen = tl.minimum(load_count(row_ends, index_strides[5], row, row < end_row), keys)
                skipped = load_count(row_starts, index_strides[4], row, row < end_row)
                most_seen = tl.max(seen)
                least_skipped = tl.min(tl.where(skipped < seen, skipped, most_seen))
            else:
                request_end = end_row + count_rows_past_window(batch, request, later_rows)
                seen = _count_seen(visibility, request, keys, request_end - 1 - row)
                after_tile = request_end - tl.minimum(first_row + BLOCK_QUERIES, end_row)
                most_seen = _count_seen(visibility, request, keys, after_tile)
                least_skipped = 0
            tl.store(row_k_seqlens + row, seen, (row < end_row) & (step == 0))
            stored = tl.where(row < end_row, tl.minimum(seen, width), 0)
            steps = tl.minimum(tile_steps - step, steps_left)
            first_block = tl.maximum(step - SETUP_STEPS, least_skipped // BLOCK_KEYS)
            end_block = tl.minimum(step + steps - SETUP_STEPS, tl.cdiv(tl.minimum(most_seen, width), BLOCK_KEYS))

            # Hold the queries, and stream the keys past them.
            if (first_block < end_block) & (tl.minimum(most_seen, width) > unscored):
                q, weights = _load_queries(queries, first_row, end_row, HEADS, HEAD_SIZE, BLOCK_QUERIES, BLOCK_HEADS)
                table = (block_offset + request.to(tl.int64) * stride_table_request, index_strides[3], max_pages, pages)
                score_rows = scores + row.to(tl.int64) * width
                for block in tl.range(first_block, end_block, num_stages=STAGES):
                    first_key = tl.cast(block, tl.int32) * BLOCK_KEYS
                    if PAGE_SIZE == 0:
                        k, scales, in_pool = _load_flat_keys(
                            cache, keys, first_key, KEY_STRIDES, SCALE_STRIDES, HEAD_SIZE, BLOCK_KEYS
                        )
                    else:
                        k, scales, in_pool = _load_keys(
                            cache, table, first_key, KEY_STRIDES, SCALE_STRIDES, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS
                        )
                    terms = tl.maximum(tl.dot(k, q.T), 0.0, tl.PropagateNan.ALL) * weights[None, :]
                    score = _sum_heads(terms, BLOCK_QUERIES, BLOCK_HEADS, SPLIT_SUM) * scales[:, None]
                    key = first_key + tl.arange(0, BLOCK_KEYS)[:, None]
                    score = tl.where(in_pool[:, None], score, float("-inf"))
                    tl.store(score_rows[None, :] + key, score, key < stored[None, :])
            steps_left -= steps
            step = 0
            tile += 1
        if tile >= tiles:
            request += 1
            start_row = end_row
            tile = 0
