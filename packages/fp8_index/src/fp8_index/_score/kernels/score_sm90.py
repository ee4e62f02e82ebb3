"""`score.py` for Hopper, in Gluon. Keys go straight from memory to the matmul's registers, so a step has no barrier.

A matmul does not mind the order of its features or of its columns, and both are chosen to suit the threads.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from .operands import PageTable, Queries, load_pages, load_queries, load_weights, locate_keys
from .share import UNSPECIALIZED, IndexStrides, score_share

# Later Triton releases renamed it.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def _result_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def _key_layout(keys: int, features: int) -> gl.DistributedLinearLayout:
    """Each thread has the rows that it has in the matmul, and 16 bytes of every 64."""
    registers = [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]]
    registers += [[0, 1 << bit] for bit in range(6, features.bit_length() - 1)]
    registers += [[1 << bit, 0] for bit in range(6, keys.bit_length() - 1)]
    threads = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [keys, features])


@gluon.constexpr_function
def _query_layout(features: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 64], [32 * 64 // features, features // 64], [4, 1], [1, 0])


@gluon.constexpr_function
def _lane_layout() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _lanes(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, _lane_layout())


@gluon.jit
def _in_operand_order(tile: gl.tensor) -> gl.tensor:
    """Reorder the features so that a thread's 16 adjacent bytes become the four groups of four that it must supply."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 64, 4, 4, 4).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@gluon.jit
def _row_and_head(first_row: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """What each of the matmul's columns stands for.

    Of every eight columns, four threads hold two each. Given four queries, each of those threads has one to itself.
    """
    SIDE_BY_SIDE: gl.constexpr = min(CONFIG.block_queries, 4)
    RUN: gl.constexpr = 8 // SIDE_BY_SIDE
    column = gl.arange(0, CONFIG.block_queries * CONFIG.block_heads, LAYOUT)
    query = column // (SIDE_BY_SIDE * CONFIG.block_heads) * SIDE_BY_SIDE + column // RUN % SIDE_BY_SIDE
    return first_row + query, column // 8 * RUN % CONFIG.block_heads + column % RUN


@gluon.jit
def _sum_heads(weighted: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    SIDE_BY_SIDE: gl.constexpr = min(CONFIG.block_queries, 4)
    RUN: gl.constexpr = 8 // SIDE_BY_SIDE
    tl.static_assert(CONFIG.block_heads % RUN == 0, "a query's heads must fill whole runs")
    runs = weighted.reshape(
        CONFIG.block_keys, CONFIG.block_queries // SIDE_BY_SIDE, CONFIG.block_heads // RUN, SIDE_BY_SIDE, RUN
    )
    return gl.sum(gl.sum(runs, 2), 3).reshape(CONFIG.block_keys, CONFIG.block_queries)


@gluon.jit
def _load_keys(
    cache: gl.tuple, table: PageTable, page: gl.tensor, block: gl.tensor, lane: gl.tensor, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A block's keys, their scales, and which of them lie in the pool."""
    tl.static_assert(CONFIG.stride_feature == 1, "a key's features must be adjacent, to load 16 at once")
    tl.static_assert(CONFIG.head_size % 64 == 0, "four threads load 64 features at a time")
    tl.static_assert(CONFIG.block_keys % 64 == 0, "a warpgroup's matmul takes 64 keys at a time")
    feature = gl.arange(0, CONFIG.head_size, gl.SliceLayout(0, _key_layout(CONFIG.block_keys, CONFIG.head_size)))
    keys, scales, in_pool = locate_keys(cache, table, page, block, lane, CONFIG)
    return gl.load(keys[:, None] + feature[None, :]), gl.load(scales), in_pool


@gluon.jit
def _multiply(k: gl.tensor, q: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = q.shape[0]
    RESULT: gl.constexpr = _result_layout(COLUMNS)
    k = gl.convert_layout(_in_operand_order(k), gl.DotOperandLayout(0, RESULT, 4))
    return warpgroup_mma(k, q.permute((1, 0)), gl.zeros([k.shape[0], COLUMNS], gl.float32, RESULT), use_acc=False)


@gluon.jit
def _finish(
    dots: gl.tensor,
    weights: gl.tensor,
    scales: gl.tensor,
    in_pool: gl.tensor,
    block: gl.tensor,
    output: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    totals = _sum_heads(gl.maximum(dots, 0.0, tl.PropagateNan.ALL) * weights[None, :], CONFIG)
    scales = gl.convert_layout(scales, gl.SliceLayout(1, totals.type.layout))[:, None]
    in_pool = gl.convert_layout(in_pool, gl.SliceLayout(1, totals.type.layout))[:, None]
    pointers, floor, room = output
    first_key = block * CONFIG.block_keys
    pointers, scores, live = pointers + first_key, gl.where(in_pool, totals * scales, float("-inf")), first_key < room
    if CONFIG.relative:
        live &= first_key >= floor
    gl.store(pointers, scores, live)


@gluon.jit
def _stream(
    queries: Queries,
    cache: gl.tuple,
    table: PageTable,
    first_row: gl.tensor,
    end_row: gl.tensor,
    first_block: gl.tensor,
    end_block: gl.tensor,
    destination: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    score_rows, skipped, stored = destination
    QUERIES: gl.constexpr = _query_layout(CONFIG.head_size)
    lane = gl.arange(0, CONFIG.block_keys, gl.SliceLayout(1, _key_layout(CONFIG.block_keys, CONFIG.head_size)))
    page, next_page = load_pages(table, first_block, lane, CONFIG), load_pages(table, first_block + 1, lane, CONFIG)

    # Hold the queries.
    row, head = _row_and_head(first_row, gl.SliceLayout(1, QUERIES), CONFIG)
    feature = gl.arange(0, CONFIG.head_size, gl.SliceLayout(0, QUERIES))[None, :]
    q = _in_operand_order(load_queries(queries, row[:, None], head[:, None], feature, end_row, CONFIG))
    row, head = _row_and_head(first_row, gl.SliceLayout(0, _result_layout(q.shape[0])), CONFIG)
    weights = load_weights(queries, row, head, end_row, CONFIG)
    k, scales, in_pool = _load_keys(cache, table, page, first_block, lane, CONFIG)
    held = gl.allocate_shared_memory(q.dtype, q.shape, gl.NVMMASharedLayout(min(CONFIG.head_size, 128), 8))
    _barrier()  # Another warp may still be multiplying by the last tile.
    held.store(q)
    fence_async_shared()
    _barrier()
    dots = _multiply(k, held)

    SCORES: gl.constexpr = _sum_heads(dots, CONFIG).type.layout
    columns = gl.arange(0, CONFIG.block_keys, gl.SliceLayout(1, SCORES))[:, None]
    pointers = gl.convert_layout(score_rows, gl.SliceLayout(0, SCORES))[None, :] + columns
    if CONFIG.relative:
        skipped = gl.convert_layout(skipped, gl.SliceLayout(0, SCORES))[None, :] - columns
    output = (pointers, skipped, gl.convert_layout(stored, gl.SliceLayout(0, SCORES))[None, :] - columns)

    # A block arrives while the one before it is finished. Bytes carried round the loop would be unpacked one by one.
    for index in range(first_block + 1, end_block):
        block = gl.cast(index, gl.int32)
        next_k, next_scales, next_in_pool = _load_keys(cache, table, next_page, block, lane, CONFIG)
        next_page = load_pages(table, block + 1, lane, CONFIG)
        _finish(dots, weights, scales, in_pool, block - 1, output, CONFIG)
        dots, scales, in_pool = _multiply(next_k, held), next_scales, next_in_pool
    _finish(dots, weights, scales, in_pool, end_block - 1, output, CONFIG)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def score_kernel_sm90(
    queries: Queries,
    cache: gl.tuple,
    cu_seqlen_q: gl.tensor,
    k_seqlens: gl.tensor,
    token_counts: gl.tensor,
    block_offset: gl.tensor,
    row_starts: gl.tensor,
    row_ends: gl.tensor,
    index_strides: IndexStrides,
    stride_table_request: gl.tensor,
    scores: gl.tensor,
    row_k_seqlens: gl.tensor,
    rows: gl.tensor,
    earlier_rows: gl.tensor,
    later_rows: gl.tensor,
    unscored: gl.tensor,
    width: gl.tensor,
    requests: gl.tensor,
    pages: gl.tensor,
    max_pages: gl.tensor,
    causal: gl.tensor,
    compress_ratio: gl.tensor,
    fewest_steps: gl.tensor,
    relative_width: gl.tensor | None,
    schedule: gl.tensor | None,
    CONFIG: gl.constexpr,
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
