"""grad_v[j] = sum_i P[i, j] grad_out[i] and grad_k[j] = scale sum_i dS[i, j] q[i]

One program owns one tile of keys of one key head. It walks the queries of every head of the group in turn, so the
group is summed in registers. Tiles are transposed: keys lie on the rows.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, Head, assign_work, head_of, load_rows, load_whole_tile, store_rows
from .blocks import (
    BALANCE,
    BLOCK,
    DELTA,
    LSE,
    PREFIX,
    PREFIX_LOW,
    ROW_FIELDS,
    ROW_SUM,
    SHIFT,
    SUFFIX,
    SUM_FIELDS,
    Block,
    Fields,
    field,
    load_block,
    masked_tile_key_terms,
    query_range,
    sequence_fields,
    total_if_block_ends,
    totals_between,
)


@triton.jit
def _accumulate(
    state: tl.tuple,
    weights: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    grads: tl.tensor,
    delta: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    grad_k, grad_v, column_sum = state
    grad_v = tl.dot(weights.to(grads.dtype), grads, grad_v, input_precision=SPEC.precision)
    grad_logits = weights * (tl.dot(values, grads.T, input_precision=SPEC.precision) - delta[None, :])
    grad_k = tl.dot(grad_logits.to(queries.dtype), queries, grad_k, input_precision=SPEC.precision)
    return grad_k, grad_v, column_sum + tl.sum(grad_logits, 1)


@triton.jit
def _walk_queries(
    state: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    q: Head,
    grad_out: Head,
    q_descriptor: tl.tensor_descriptor | None,
    grad_descriptor: tl.tensor_descriptor | None,
    sums: Fields,
    row_terms: Fields,
    block: Block,
    start: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    STEP: tl.constexpr = SPEC.block_queries
    columns = start + tl.arange(0, SPEC.block_keys)
    block_stop = (block.number + 1) * BLOCK
    head_start, head_tiles, whole_start, whole_stop, tail_tiles = query_range(block, start, q.origin, window, SPEC)
    has_queries = head_tiles + tail_tiles + (whole_stop - whole_start) > 0
    before_head = totals_between(sums, block_stop, tl.where(has_queries, head_start, 0), tl.arange(0, 128))
    between = before_head
    if (whole_start > block_stop) & (head_tiles > 0):
        between += total_if_block_ends(sums, whole_start)
    suffix = tl.load(field(sums, SUFFIX) + columns)
    for position in range(whole_start, whole_stop, STEP):
        rows = position + tl.arange(0, STEP)
        queries = load_whole_tile(q, q_descriptor, position, STEP, SPEC.key_size, SPEC.key_width)
        grads = load_whole_tile(grad_out, grad_descriptor, position, STEP, SPEC.value_size, SPEC.value_width)
        shift, delta = tl.load(field(row_terms, SHIFT) + rows), tl.load(field(row_terms, DELTA) + rows)
        total = total_if_block_ends(sums, position + STEP)
        scores = tl.dot(keys, queries.T, input_precision=SPEC.precision)
        weights = tl.exp2(scores * scale + shift[None, :] + (suffix + between)[:, None])
        state = _accumulate(state, weights, values, queries, grads, delta, SPEC)
        between += total

    for index in tl.range(tail_tiles + head_tiles, num_stages=1):
        in_tail = index < tail_tiles
        position = tl.where(in_tail, whole_stop + index * STEP, head_start + (index - tail_tiles) * STEP)
        rows = position + tl.arange(0, STEP)
        in_q = (rows < block.length) & (q.origin + rows >= 0)
        queries = load_rows(q, position, in_q, SPEC.key_size, SPEC.key_width)
        grads = load_rows(grad_out, position, in_q, SPEC.value_size, SPEC.value_width)
        high, low = masked_tile_key_terms(sums, columns, tl.where(in_tail, between, before_head), position < block_stop)
        decay = tl.load(field(sums, PREFIX) + rows)[None, :] + high[:, None]
        decay += tl.load(field(sums, PREFIX_LOW) + rows)[None, :] + low[:, None]
        logits = tl.dot(keys, queries.T, input_precision=SPEC.precision) * scale + decay
        visible = (columns[:, None] <= rows[None, :]) & ((columns + window)[:, None] > rows[None, :])
        weights = tl.where(visible, tl.exp2(logits - tl.load(field(sums, LSE) + rows)[None, :]), 0.0)
        state = _accumulate(state, weights, values, queries, grads, tl.load(field(row_terms, DELTA) + rows), SPEC)
        between += total_if_block_ends(sums, position + STEP)
    return state


@triton.jit(do_not_specialize=["batch_heads", "heads", "slots", "first_query", "window", "wave"])
def grad_keys_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad_out: tl.tuple,
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    q_descriptor: tl.tensor_descriptor | None,
    grad_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
    tile_balance: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    wave: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    tiles = slots * (BLOCK // SPEC.block_keys)
    batch_key_head, tile = assign_work(tl.program_id(0), batch_heads // group, tiles, wave)
    slot = tile * SPEC.block_keys // BLOCK
    place = load_block(plan, batch_key_head * group, slot, slots)
    if place.number * BLOCK >= place.length:
        return
    batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
    start = place.number * BLOCK + tile * SPEC.block_keys % BLOCK
    columns = start + tl.arange(0, SPEC.block_keys)
    in_k = columns < place.length
    real = in_k & place.real
    keys = load_rows(head_of(k, batch, key_head, place.origin, SPEC), start, real, SPEC.key_size, SPEC.key_width)
    values = load_rows(head_of(v, batch, key_head, place.origin, SPEC), start, real, SPEC.value_size, SPEC.value_width)

    key_result = tl.full([SPEC.block_keys, SPEC.key_width], 0, tl.float32)
    value_result = tl.full([SPEC.block_keys, SPEC.value_width], 0, tl.float32)
    origin = place.origin - first_query
    for member in range(group):
        head, batch_head = key_head * group + member, batch_key_head * group + member
        sums = sequence_fields(all_sums, batch_head, slot - place.number, slots, SUM_FIELDS, BLOCK)
        row_terms = sequence_fields(all_rows, batch_head, slot - place.number, slots, ROW_FIELDS, BLOCK)
        key_result, value_result, column_sum = _walk_queries(
            (key_result, value_result, tl.full([SPEC.block_keys], 0, tl.float32)),
            keys,
            values,
            head_of(q, batch, head, origin, SPEC),
            head_of(grad_out, batch, head, origin, SPEC),
            q_descriptor,
            grad_descriptor,
            sums,
            row_terms,
            load_block(plan, batch_head, slot, slots),
            start,
            window,
            scale * LOG2_E,
            SPEC,
        )
        balance = column_sum - tl.load(field(row_terms, ROW_SUM) + columns, in_k & (origin + columns >= 0), 0.0)
        tl.store(field(row_terms, BALANCE) + columns, balance)
        tl.store(tile_balance + batch_head.to(tl.int64) * tiles + tile, tl.sum(balance))

    store_rows(head_of(grad_k, batch, key_head, place.origin, SPEC), start, in_k, key_result * scale, SPEC.key_size)
    store_rows(head_of(grad_v, batch, key_head, place.origin, SPEC), start, in_k, value_result, SPEC.value_size)
