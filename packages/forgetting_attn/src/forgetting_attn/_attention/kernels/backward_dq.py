"""dq = scale dS k

One program owns one tile of queries of one head, and walks the keys as the forward pass does. It also leaves the
row data that `backward_dkdv.py` needs.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits, logits_gradient
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.splits import locate_split, store_entries
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    ROW_FIELDS,
    SUFFIX,
    SUM_FIELDS,
    UNSPECIALIZED,
    field,
    is_visible,
    key_range,
    load_block,
    masked_tile_key_bias,
    masked_tile_start,
    sequence_fields,
    share_of_keys,
    split_row_sums,
    store_row_data,
    total_if_block_starts,
    totals_of_nearer_splits,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def backward_dq_kernel(
    q: View,
    grad_out: View,
    k: View,
    v: View,
    out: View,
    dq: View,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
    entries: tl.tensor,
    row_sums: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    window: tl.tensor,
    wave: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    tiles = (slots - first_query // BLOCK) * (BLOCK // CONFIG.block_queries)
    batch_head, tile = assign_work(tl.program_id(0) // splits, batch_heads, tiles, wave)
    split = tl.program_id(0) % splits
    slot_position = slots * BLOCK - (tile + 1) * CONFIG.block_queries
    slot = slot_position // BLOCK
    block = load_block(plan, batch_head, slot, slots)
    if block.number * BLOCK >= block.length:
        return
    batch, head = batch_head // heads, batch_head % heads
    origin = block.origin - first_query
    k_head = head_of(k, batch, head // group, block.origin, CONFIG)
    v_head = head_of(v, batch, head // group, block.origin, CONFIG)
    sums = sequence_fields(all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
    start = block.number * BLOCK + slot_position % BLOCK
    rows = start + tl.arange(0, CONFIG.block_queries)
    in_q = (rows < block.length) & (origin + rows >= 0)
    real = in_q & block.real
    queries = load_rows(head_of(q, batch, head, origin, CONFIG), start, real, CONFIG.key_size, CONFIG.key_width)
    grads = load_rows(
        head_of(grad_out, batch, head, origin, CONFIG), start, real, CONFIG.value_size, CONFIG.value_width
    )
    outputs = load_rows(head_of(out, batch, head, origin, CONFIG), start, real, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    shift = tl.load(field(sums, PREFIX) + rows) - tl.load(field(sums, LSE) + rows)
    keys = share_of_keys(key_range(block, start, first_query, window, CONFIG), split, splits, CONFIG.block_keys, False)

    result = tl.full([CONFIG.block_queries, CONFIG.key_width], 0, tl.float32)
    row_sum = tl.full([CONFIG.block_queries], 0, tl.float32)
    between = totals_of_nearer_splits(sums, keys, tl.arange(0, 128))
    for index in range((keys.whole_stop - keys.whole_start) // CONFIG.block_keys):
        position = keys.whole_stop - (index + 1) * CONFIG.block_keys
        key_tile = load_whole_tile(
            k_head, first_descriptor, position, CONFIG.block_keys, CONFIG.key_size, CONFIG.key_width
        )
        values = load_whole_tile(
            v_head, second_descriptor, position, CONFIG.block_keys, CONFIG.value_size, CONFIG.value_width
        )
        suffix = tl.load(field(sums, SUFFIX) + position + tl.arange(0, CONFIG.block_keys))
        total = total_if_block_starts(sums, position)
        scores = row_products(queries, key_tile, CONFIG)
        grad_weights = row_products(grads, values, CONFIG)
        weights = tl.exp2(form_logits(scores, logit_options, suffix[None, :], (shift + between)[:, None]))
        grad_logits = logits_gradient(weights, grad_weights, delta[:, None])
        row_sum += tl.sum(grad_logits, 1)
        result = add_product(result, grad_logits, key_tile, CONFIG)
        between += total

    prefix, prefix_low = tl.load(field(sums, PREFIX) + rows), tl.load(field(sums, PREFIX_LOW) + rows)
    lse = tl.load(field(sums, LSE) + rows)
    for index in tl.range(keys.masked_tiles, num_stages=1):
        position = masked_tile_start(keys, index, CONFIG.block_keys)
        columns = position + tl.arange(0, CONFIG.block_keys)
        key_tile = load_rows(k_head, position, columns < block.length, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, columns < block.length, CONFIG.value_size, CONFIG.value_width)
        high, low = masked_tile_key_bias(sums, columns, between, position >= keys.diagonal_start)
        decay = (prefix[:, None] + high[None, :]) + (prefix_low[:, None] + low[None, :])
        logits = form_logits(row_products(queries, key_tile, CONFIG), logit_options, decay)
        visible = is_visible(rows[:, None], columns[None, :], window)
        weights = tl.where(visible, tl.exp2(logits - lse[:, None]), 0.0)
        grad_logits = logits_gradient(weights, row_products(grads, values, CONFIG), delta[:, None])
        row_sum += tl.sum(grad_logits, 1)
        result = add_product(result, grad_logits, key_tile, CONFIG)
        between += total_if_block_starts(sums, position)

    row_data = sequence_fields(all_rows, batch_head, slot, slots, ROW_FIELDS, BLOCK)
    own_row_sums = split_row_sums(row_sums, batch_head, slot, slots, first_query, split, splits)
    places = slot_position % BLOCK + tl.arange(0, CONFIG.block_queries)
    store_row_data(row_data, own_row_sums, places, shift, delta, tl.where(real, row_sum, 0.0), split, splits)
    result *= logit_options.scale
    if splits > 1:
        own = locate_split(split, splits, batch, origin, head, tokens, heads)
        store_entries(entries, own.first_entry + rows * own.entry_stride, in_q, result, CONFIG.key_width)
    else:
        store_rows(head_of(dq, batch, head, origin, CONFIG), start, in_q, result, CONFIG.key_size)
