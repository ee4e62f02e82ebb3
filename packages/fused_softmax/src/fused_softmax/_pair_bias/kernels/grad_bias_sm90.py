"""`grad_bias.py` for Hopper. A program holds 128 x 128 pairs, a quarter in each math warpgroup.

It uses the ring of `stages_sm90.py`. The first two items bring the bias, which stays. Then each row has an item for its
queries and one for its keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from ..._common.layouts import result_layout
from ..._common.rings import buffer, publish_copies, release, wait_full
from .loader_sm90 import Pair, Side, begin_item, copy_bias, copy_tiles, copy_vectors
from .products_sm90 import zeros
from .stages_sm90 import (
    TILE,
    Stages,
    Work,
    make_stages,
    pass_over,
    place_of_row,
    resident_vector,
    run_partitions,
    streamed_bias,
    streamed_tile,
    streamed_vector,
)
from .tiles import HIDDEN, UNSPECIALIZED, form_logits, padded, recompute_weights


@gluon.jit
def _load_side(
    stages: Stages,
    count: gl.tensor,
    side: Side,
    pair: Pair,
    tokens: gl.tensor,
    OF_KEYS: gl.constexpr,
) -> None:
    begin_item(stages, count, 4 * side.descriptors[0].block_type.nbytes)
    for slot in gl.static_range(2):
        copy_tiles(stages, count, slot, side.descriptors[slot], pair)
    for slot in gl.static_range(len(side.vectors)):
        copy_vectors(stages, count, slot, side.vectors[slot], pair, tokens, OF_KEYS)
    publish_copies(stages.ring, count)


@gluon.jit
def _load_rows(
    stages: Stages, work: Work, sources: gl.tuple, _KEYS_RESIDENT: gl.constexpr, _CONFIG: gl.constexpr
) -> None:
    of_queries, of_keys, bias, first_key = sources
    count = gl.to_tensor(0)
    for half in gl.static_range(2):
        begin_item(stages, count, bias.block_type.nbytes)
        copy_bias(stages, count, bias, work, first_key + half * TILE)
        publish_copies(stages.ring, count)
        count += 1
    for row in range(work.first_row, work.rows, work.row_step):
        places = place_of_row(work, row), place_of_row(work, row)
        _load_side(
            stages, count, of_queries, Pair(places, (work.first, work.first + TILE)), work.resident_tokens, False
        )
        _load_side(stages, count + 1, of_keys, Pair(places, (first_key, first_key + TILE)), work.streamed_tokens, True)
        count += 2


@gluon.jit
def _start_products(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right.permute((1, 0)), zeros(right.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _grad_bias(stages: Stages, work: Work, operands: gl.tuple, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    sums, first_key, scale = operands
    STEP: gl.constexpr = CONFIG.step
    HALF: gl.constexpr = GROUP // 2
    first_query, first_key = work.first + HALF * TILE, first_key + GROUP % 2 * TILE
    rows = gl.cdiv(work.rows - work.first_row, work.row_step)
    own_rows = gl.where((first_query < work.resident_tokens) & (first_key < work.streamed_tokens), rows, 0)
    count = pass_over(stages, gl.to_tensor(0), 2)
    totals: gl.tuple = ()
    for _ in gl.static_range(0, TILE, STEP):
        totals += (zeros(STEP),)

    for _row in range(own_rows):
        wait_full(stages.ring, count)
        wait_full(stages.ring, count + 1)
        query_tile, grads = buffer(stages.ring, count, HALF), buffer(stages.ring, count, 2 + HALF)
        row_max = resident_vector(stages, count, 0, HALF, CONFIG)[:, None]
        log_sum = resident_vector(stages, count, 1, HALF, CONFIG)[:, None]
        delta = resident_vector(stages, count, 2, HALF, CONFIG)[:, None]
        updated: gl.tuple = ()
        for first in gl.static_range(0, TILE, STEP):
            pending_scores = _start_products(query_tile, streamed_tile(stages, count + 1, 0, first, GROUP, CONFIG))
            pending_grads = _start_products(grads, streamed_tile(stages, count + 1, 1, first, GROUP, CONFIG))
            bias = streamed_bias(stages, GROUP % 2, first, GROUP, CONFIG)
            mask = streamed_vector(stages, count + 1, 0, first, GROUP, CONFIG)
            scores, grad_weights = warpgroup_mma_wait(0, deps=[pending_scores, pending_grads])
            weights = recompute_weights(form_logits(scores, scale, bias, mask, CONFIG), row_max, log_sum)
            total = totals[first // STEP]
            updated += (gl.where(mask != HIDDEN, gl.fma(weights, grad_weights - delta, total), total),)
        totals = updated
        release(stages.ring, count, ONLY_ASYNC=True)
        release(stages.ring, count + 1, ONLY_ASYNC=True)
        count += 2
    pass_over(stages, count, 2 * (rows - own_rows))

    tokens = first_query + gl.arange(0, TILE, gl.SliceLayout(1, result_layout(STEP)))[:, None]
    for first in gl.static_range(0, TILE, STEP):
        columns = first_key + first + gl.arange(0, STEP, gl.SliceLayout(0, result_layout(STEP)))[None, :]
        pointers = sums + tokens.to(gl.int64) * work.streamed_tokens + columns
        gl.store(pointers, totals[first // STEP], (tokens < work.resident_tokens) & (columns < work.streamed_tokens))


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "sums", "splits"])
def grad_bias_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    sums: gl.tensor,
    statistics: gl.tensor,
    deltas: gl.tensor,
    bias: tma.tensor_descriptor,
    masks: gl.tensor,
    stops: gl.tensor,
    rows: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    scale: gl.tensor,
    splits: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    down, across = gl.cdiv(queries, 2 * TILE), gl.cdiv(keys, 2 * TILE)
    first_query, first_key = gl.program_id(0) // across % down * (2 * TILE), gl.program_id(0) % across * (2 * TILE)
    matrix = gl.program_id(0) // across // down
    batch, split, head = matrix // heads // splits, matrix // heads % splits, matrix % heads
    work = Work(batch, head, first_query, split, splits, stops, rows, heads, queries, keys)
    of_queries = Side((q, grad_out), ((statistics, 2), (statistics + padded(queries), 2), (deltas, 1)), ())
    sources = (of_queries, Side((k, v), ((masks, 1),), ()), bias, first_key)
    operands = (sums + matrix.to(gl.int64) * queries * keys, first_key, scale)
    run_partitions(_load_rows, sources, _grad_bias, operands, make_stages(q, bias, 2, CONFIG), work, False, CONFIG)
