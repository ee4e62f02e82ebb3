"""With P the softmax weights, dS[i, j] = P[i, j] (grad_out[i].v[j] - DELTA[i]) and grad_q = scale dS k.

One program owns one tile of queries of one head, and walks the keys as the forward pass does. It also leaves the
per-row terms that `backward_keys.py` needs.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, assign_work, head_of, load_rows, load_whole_tile, store_rows
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    ROW_FIELDS,
    SUFFIX,
    SUM_FIELDS,
    field,
    key_range,
    load_block,
    masked_tile_key_terms,
    masked_tile_start,
    sequence_fields,
    store_row_terms,
    total_if_block_starts,
)


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "slots", "first_query", "window", "wave"])
def grad_queries_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    grad_out: tl.tuple,
    grad_q: tl.tuple,
    k_descriptor: tl.tensor_descriptor | None,
    v_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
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
    tiles = (slots - first_query // BLOCK) * (BLOCK // SPEC.block_queries)
    batch_head, tile = assign_work(tl.program_id(0), batch_heads, tiles, wave)
    slot_position = slots * BLOCK - (tile + 1) * SPEC.block_queries
    slot = slot_position // BLOCK
    block = load_block(plan, batch_head, slot, slots)
    if block.number * BLOCK >= block.length:
        return
    batch, head = batch_head // heads, batch_head % heads
    origin = block.origin - first_query
    k_head = head_of(k, batch, head // group, block.origin, SPEC)
    v_head = head_of(v, batch, head // group, block.origin, SPEC)
    sums = sequence_fields(all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
    row_terms = sequence_fields(all_rows, batch_head, slot - block.number, slots, ROW_FIELDS, BLOCK)
    start = block.number * BLOCK + slot_position % BLOCK
    rows = start + tl.arange(0, SPEC.block_queries)
    in_q = (rows < block.length) & (origin + rows >= 0)
    real = in_q & block.real
    queries = load_rows(head_of(q, batch, head, origin, SPEC), start, real, SPEC.key_size, SPEC.key_width)
    grads = load_rows(head_of(grad_out, batch, head, origin, SPEC), start, real, SPEC.value_size, SPEC.value_width)
    outputs = load_rows(head_of(out, batch, head, origin, SPEC), start, real, SPEC.value_size, SPEC.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    shift = tl.load(field(sums, PREFIX) + rows) - tl.load(field(sums, LSE) + rows)
    keys = key_range(block, start, first_query, window, SPEC)
    log2_scale = scale * LOG2_E

    result = tl.full([SPEC.block_queries, SPEC.key_width], 0, tl.float32)
    row_sum = tl.full([SPEC.block_queries], 0, tl.float32)
    between = 0.0
    for index in range((keys.diagonal_start - keys.whole_start) // SPEC.block_keys):
        position = keys.diagonal_start - (index + 1) * SPEC.block_keys
        key_tile = load_whole_tile(k_head, k_descriptor, position, SPEC.block_keys, SPEC.key_size, SPEC.key_width)
        values = load_whole_tile(v_head, v_descriptor, position, SPEC.block_keys, SPEC.value_size, SPEC.value_width)
        suffix = tl.load(field(sums, SUFFIX) + position + tl.arange(0, SPEC.block_keys))
        total = total_if_block_starts(sums, position)
        scores = tl.dot(queries, key_tile.T, input_precision=SPEC.precision)
        grad_weights = tl.dot(grads, values.T, input_precision=SPEC.precision)
        weights = tl.exp2(scores * log2_scale + suffix[None, :] + (shift + between)[:, None])
        grad_logits = weights * (grad_weights - delta[:, None])
        row_sum += tl.sum(grad_logits, 1)
        result = tl.dot(grad_logits.to(key_tile.dtype), key_tile, result, input_precision=SPEC.precision)
        between += total

    prefix, prefix_low = tl.load(field(sums, PREFIX) + rows), tl.load(field(sums, PREFIX_LOW) + rows)
    lse = tl.load(field(sums, LSE) + rows)
    for index in tl.range(keys.masked_tiles, num_stages=1):
        position = masked_tile_start(keys, index, SPEC.block_keys)
        columns = position + tl.arange(0, SPEC.block_keys)
        key_tile = load_rows(k_head, position, columns < block.length, SPEC.key_size, SPEC.key_width)
        values = load_rows(v_head, position, columns < block.length, SPEC.value_size, SPEC.value_width)
        high, low = masked_tile_key_terms(sums, columns, between, position >= keys.diagonal_start)
        decay = (prefix[:, None] + high[None, :]) + (prefix_low[:, None] + low[None, :])
        logits = tl.dot(queries, key_tile.T, input_precision=SPEC.precision) * log2_scale + decay
        visible = (columns[None, :] <= rows[:, None]) & (columns[None, :] > (rows - window)[:, None])
        weights = tl.where(visible, tl.exp2(logits - lse[:, None]), 0.0)
        grad_logits = weights * (tl.dot(grads, values.T, input_precision=SPEC.precision) - delta[:, None])
        row_sum += tl.sum(grad_logits, 1)
        result = tl.dot(grad_logits.to(key_tile.dtype), key_tile, result, input_precision=SPEC.precision)
        between += total_if_block_starts(sums, position)

    store_row_terms(row_terms, rows, shift, delta, tl.where(real, row_sum, 0.0))
    store_rows(head_of(grad_q, batch, head, origin, SPEC), start, in_q, result * scale, SPEC.key_size)
