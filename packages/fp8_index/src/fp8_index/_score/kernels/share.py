"""score[m, n] = k_s[n] * sum_h q_s[m, h] * relu(q[m, h] . k[n]), for the keys that row m sees.

One program owns a stretch of the line of steps that `schedule.py` describes. A step's matmul has a row per key and a
column per query and head. That way round, a thread holds many heads of one score and adds them up by itself, and a NaN
in a key that is not seen stays in a row that is not stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .operands import PageTable, Queries, load_page
from .schedule import (
    SETUP_STEPS,
    Batch,
    count_rows_past_window,
    end_of_rows,
    keep_load,
    load_boundary,
    load_count,
    load_keys_and_steps,
    load_split,
    steps_until,
    take_share,
)

# Triton specialises on whatever is inside a tuple, so the kernels take these one by one.
UNSPECIALIZED = [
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
    "relative_width",
    "schedule",
]


class IndexStrides(NamedTuple):
    """The last stride of each index tensor."""

    cu_seqlen_q: int
    k_seqlens: int
    token_counts: int
    block_offset: int
    row_starts: int
    row_ends: int


@triton.jit
def _count_seen(causal_rule: tl.tuple, request: tl.tensor, keys: tl.tensor, later_queries: tl.tensor) -> tl.tensor:
    """How many of a request's keys a query sees, given how many of its queries come after that one."""
    causal, token_counts, stride, compress_ratio = causal_rule
    seen = tl.maximum(load_count(token_counts, stride, request, causal != 0) - later_queries, 0)
    if compress_ratio != 1:  # The first load of keys waits for this, and a division is slow.
        seen //= compress_ratio
    return tl.where(causal != 0, tl.minimum(seen, keys), keys)


@triton.jit
def _zero_counts(row_k_seqlens: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, lanes: tl.tensor) -> None:
    BLOCK_ROWS: tl.constexpr = lanes.shape[0]
    for first in range(first_row + tl.program_id(0) * BLOCK_ROWS, end_row, tl.num_programs(0) * BLOCK_ROWS):
        row = first + lanes
        tl.store(row_k_seqlens + row, 0, row < end_row)


@triton.jit
def score_share(
    queries: Queries,
    cache: tl.tuple,
    indices: tl.tuple,
    strides: IndexStrides,
    stride_table_request: tl.tensor,
    outputs: tl.tuple,
    window: tl.tuple,
    sizes: tl.tuple,
    relative_width: tl.tensor | None,
    schedule: tl.tensor | None,
    CONFIG: tl.constexpr,
    lanes: tl.constexpr,
    stream: tl.constexpr,
) -> None:
    """What both scoring kernels do with their arguments.

    A tile whose rows see at most `unscored` keys is skipped. If `row_ends` is a tensor, it and `row_starts` give each
    row's range of keys, in place of the causal rule. With CONFIG.relative, a row of `scores` then has `relative_width`
    columns, and both they and the row's count start at its first key.

    The kernels in `score.py` and `score_sm90.py` give the last two. `lanes(n)` counts to n. `stream` scores the
    rows from `first_row` against some blocks of keys, and writes the first `stored` columns of each of `score_rows`.
    With CONFIG.relative it leaves out the first `skipped`, which lie in the row before.
    """
    cu_seqlen_q, k_seqlens, token_counts, block_offset, row_starts, row_ends = indices
    scores, row_k_seqlens = outputs
    rows, earlier_rows, later_rows, unscored = window
    width, requests, pages, max_pages, causal, compress_ratio, fewest_steps = sizes
    batch = Batch(cu_seqlen_q, strides.cu_seqlen_q, k_seqlens, strides.k_seqlens, requests, rows, width, earlier_rows)
    causal_rule = (causal, token_counts, strides.token_counts, compress_ratio)
    BLOCK_QUERIES: tl.constexpr = CONFIG.block_queries
    BLOCK_KEYS: tl.constexpr = CONFIG.block_keys
    # Triton's pipeline asks for page ids only when the queries have arrived. An earlier load puts them in the cache.
    TOUCHES_PAGES: tl.constexpr = CONFIG.stages > 0 and CONFIG.page_size > 0
    tl.static_assert(CONFIG.heads <= CONFIG.block_heads, "a tile must hold all the heads of a query")

    # Take a share of the steps.
    surveyed = lanes(CONFIG.block_requests)
    if schedule is None:
        steps_left, request, tile, step, start_row, end_owned_row = take_share(batch, surveyed, fewest_steps, CONFIG)
    else:
        request, tile, step = load_split(schedule, tl.program_id(0), requests)
        stop = load_split(schedule, tl.program_id(0) + 1, requests)
        end_owned_row = load_boundary(batch, requests)
        start_row = end_of_rows(batch, request, surveyed)
        steps_left = steps_until(stop, request, tile, step)
        if end_owned_row < rows:
            end_owned_row = end_of_rows(batch, requests, surveyed)
    first_owned_row = load_boundary(batch, 0)  # Any earlier, the lengths would wait for it to come from memory.
    start_row = tl.maximum(start_row, first_owned_row)
    if (first_owned_row > 0) | (end_owned_row < rows):
        _zero_counts(row_k_seqlens, 0, first_owned_row, lanes(128))
        _zero_counts(row_k_seqlens, end_owned_row, rows, lanes(128))

    while (steps_left > 0) & (request < requests):
        end_row = tl.maximum(load_boundary(batch, request + 1), start_row)
        keys, tile_steps = load_keys_and_steps(batch, request, BLOCK_KEYS)
        tiles = tl.cdiv(end_row - start_row, BLOCK_QUERIES)
        if tile < tiles:
            page_ids = block_offset + request.to(tl.int64) * stride_table_request
            table = PageTable(page_ids, strides.block_offset, max_pages, pages, keys)
            if TOUCHES_PAGES:
                first_key = tl.maximum(tl.minimum(step, tile_steps) - SETUP_STEPS, 0) * BLOCK_KEYS
                first_page = load_page(table, first_key // CONFIG.page_size)

            # Find what the rows see. The last queries see the most and go first, so the launch ends on light work.
            first_row = start_row + (tiles - 1 - tile) * BLOCK_QUERIES
            row = first_row + lanes(BLOCK_QUERIES)
            if row_ends.dtype.is_ptr():
                seen = tl.minimum(load_count(row_ends, strides.row_ends, row, row < end_row), keys)
                skipped = load_count(row_starts, strides.row_starts, row, row < end_row)
                if CONFIG.relative:
                    seen = skipped + tl.minimum(seen - skipped, relative_width)
                most_seen = tl.max(seen, 0)
                least_skipped = tl.min(tl.where(skipped < seen, skipped, most_seen), 0)
            else:
                request_end = end_row + count_rows_past_window(batch, request, later_rows)
                seen = _count_seen(causal_rule, request, keys, request_end - 1 - row)
                after_tile = request_end - tl.minimum(first_row + BLOCK_QUERIES, end_row)
                most_seen = _count_seen(causal_rule, request, keys, after_tile)
                skipped, least_skipped = 0, 0
            if CONFIG.relative:
                tl.store(row_k_seqlens + row, seen - skipped, (row < end_row) & (step == 0))
            else:
                tl.store(row_k_seqlens + row, seen, (row < end_row) & (step == 0))
            stored = tl.where(row < end_row, tl.minimum(seen, width), 0)
            steps = tl.minimum(tile_steps - step, steps_left)
            first_block = tl.maximum(step - SETUP_STEPS, least_skipped // BLOCK_KEYS)
            end_block = tl.minimum(step + steps - SETUP_STEPS, tl.cdiv(tl.minimum(most_seen, width), BLOCK_KEYS))

            # Hold the queries, and stream the keys past them.
            if (first_block < end_block) & (tl.minimum(most_seen, width) > unscored):
                if TOUCHES_PAGES:
                    stored = keep_load(stored, first_page)
                if CONFIG.relative:
                    score_rows = scores + (row.to(tl.int64) * relative_width - skipped)
                else:
                    score_rows = scores + row.to(tl.int64) * width
                destination = (score_rows, skipped, stored)
                stream(queries, cache, table, first_row, end_row, first_block, end_block, destination, CONFIG)
            steps_left -= steps
            step = 0
            tile += 1
        if tile >= tiles:
            request += 1
            start_row = end_row
            tile = 0
            if schedule is not None:
                step = 0  # A split may name a tile that the request no longer has.
        if schedule is not None:
            steps_left = steps_until(stop, request, tile, step)
