"""Holds a tile of queries and streams blocks of keys past it, on any GPU. `share.py` describes the arguments."""

import triton
import triton.language as tl

from ..._cache.kernels.e4m3 import as_matmul_operand
from .operands import PageTable, Queries, load_pages, load_queries, load_weights, locate_keys
from .share import UNSPECIALIZED, IndexStrides, score_share
from .sums import sum_in_order


@triton.jit
def _lanes(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT)


@triton.jit
def _sum_heads(weighted: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Add up each query's columns.

    Of every eight columns of a matmul's result, four threads hold two each. A plain sum has all four compute every
    total. With CONFIG.split_sum each adds up its own, and the splits bring the four parts of a total to one thread.
    """
    BLOCK_KEYS: tl.constexpr = CONFIG.block_keys
    BLOCK_QUERIES: tl.constexpr = CONFIG.block_queries
    BLOCK_HEADS: tl.constexpr = CONFIG.block_heads
    if CONFIG.split_sum:
        tl.static_assert(BLOCK_HEADS % 8 == 0, "a query must own whole groups of eight columns")
        by_thread = tl.permute(
            tl.reshape(weighted, (BLOCK_KEYS, BLOCK_QUERIES, BLOCK_HEADS // 8, 4, 2)), (0, 1, 3, 2, 4)
        )
        parts = sum_in_order(tl.reshape(by_thread, (BLOCK_KEYS, BLOCK_QUERIES * 4, BLOCK_HEADS // 4)))
        even, odd = tl.split(tl.reshape(parts, (BLOCK_KEYS, BLOCK_QUERIES, 2, 2)))
        first, second = tl.split(even + odd)
        total = first + second
    else:
        total = tl.sum(tl.reshape(weighted, (BLOCK_KEYS, BLOCK_QUERIES, BLOCK_HEADS)), 2)
    return total


@triton.jit
def _stream(
    queries: Queries,
    cache: tl.tuple,
    table: PageTable,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    destination: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    score_rows, skipped, stored = destination
    column = tl.arange(0, CONFIG.block_queries * CONFIG.block_heads)
    row, head = first_row + column // CONFIG.block_heads, column % CONFIG.block_heads
    lane, feature = tl.arange(0, CONFIG.block_keys), tl.arange(0, CONFIG.head_size)[None, :]
    weights = load_weights(queries, row, head, end_row, CONFIG)
    # If they were transposed inside the loop, Triton 3.9 would copy them to shared memory at every step.
    q = as_matmul_operand(load_queries(queries, row[:, None], head[:, None], feature, end_row, CONFIG)).T
    for index in tl.range(first_block, end_block, num_stages=CONFIG.stages):
        block = tl.cast(index, tl.int32)
        keys, scales, in_pool = locate_keys(cache, table, load_pages(table, block, lane, CONFIG), block, lane, CONFIG)
        k = tl.load(keys[:, None] + feature.to(tl.int64) * CONFIG.stride_feature, in_pool[:, None])
        scale = tl.load(scales, in_pool)
        weighted = tl.maximum(tl.dot(as_matmul_operand(k), q), 0.0, tl.PropagateNan.ALL) * weights[None, :]
        score = tl.where(in_pool[:, None], _sum_heads(weighted, CONFIG) * scale[:, None], float("-inf"))
        key = block * CONFIG.block_keys + lane[:, None]
        pointers, live = score_rows[None, :] + key, key < stored[None, :]
        if CONFIG.relative:
            live &= key >= skipped[None, :]
        tl.store(pointers, score, live)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def score_kernel(
    queries: Queries,
    cache: tl.tuple,
    cu_seqlen_q: tl.tensor,
    k_seqlens: tl.tensor,
    token_counts: tl.tensor,
    block_offset: tl.tensor,
    row_starts: tl.tensor,
    row_ends: tl.tensor,
    index_strides: IndexStrides,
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
    relative_width: tl.tensor | None,
    schedule: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> None:
    indices = (cu_seqlen_q, k_seqlens, token_counts, block_offset, row_starts, row_ends)
    outputs, window = (scores, row_k_seqlens), (rows, earlier_rows, later_rows, unscored)
    sizes = (width, requests, pages, max_pages, causal, compress_ratio, fewest_steps)
    score_share(
        queries,
        cache,
        indices,
        index_strides,
        stride_table_request,
        outputs,
        window,
        sizes,
        relative_width,
        schedule,
        CONFIG,
        _lanes,
        _stream,
    )
