"""dv = P' grad_out and dk = scale dS' q

One program owns one tile of keys of one key head. It walks the queries of every head of the group in turn, so the
group is summed in registers. Tiles are transposed: keys lie on the rows. With several `splits` it takes a share
of the heads.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits
from ..._common.attention.matmuls import add_to_dk_and_dv, row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.splits import locate_split, share_of_group, store_entries
from ..._common.attention.tiles import Head, View, head_of, load_rows, load_whole_tile, store_rows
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
    UNSPECIALIZED,
    Block,
    Fields,
    field,
    is_visible,
    load_block,
    masked_tile_key_bias,
    query_range,
    sequence_fields,
    total_if_block_ends,
    totals_between,
)


@triton.jit
def _walk_queries(
    dk: tl.tensor,
    dv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q: Head,
    grad_out: Head,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    sums: Fields,
    row_data: Fields,
    block: Block,
    start: tl.tensor,
    window: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one query head to `dk` and `dv`. Also returns each key's sum of dS."""
    STEP: tl.constexpr = CONFIG.block_queries
    columns = start + tl.arange(0, CONFIG.block_keys)
    block_stop = (block.number + 1) * BLOCK
    head_start, head_tiles, whole_start, whole_stop, tail_tiles = query_range(block, start, q.origin, window, CONFIG)
    has_queries = head_tiles + tail_tiles + (whole_stop - whole_start) > 0
    before_head = totals_between(sums, block_stop, tl.where(has_queries, head_start, 0), tl.arange(0, 128))
    between = before_head
    if (whole_start > block_stop) & (head_tiles > 0):
        between += total_if_block_ends(sums, whole_start)
    column_sum = tl.full([CONFIG.block_keys], 0, tl.float32)
    suffix = tl.load(field(sums, SUFFIX) + columns)
    for position in range(whole_start, whole_stop, STEP):
        rows = position + tl.arange(0, STEP)
        queries = load_whole_tile(q, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        grads = load_whole_tile(grad_out, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        shift, delta = tl.load(field(row_data, SHIFT) + rows), tl.load(field(row_data, DELTA) + rows)
        total = total_if_block_ends(sums, position + STEP)
        scores = row_products(keys, queries, CONFIG)
        weights = tl.exp2(form_logits(scores, logit_options, shift[None, :], (suffix + between)[:, None]))
        dk, dv, grad_logits = add_to_dk_and_dv(dk, dv, weights, values, queries, grads, delta, CONFIG)
        column_sum += tl.sum(grad_logits, 1)
        between += total

    for index in tl.range(tail_tiles + head_tiles, num_stages=1):
        in_tail = index < tail_tiles
        position = tl.where(in_tail, whole_stop + index * STEP, head_start + (index - tail_tiles) * STEP)
        rows = position + tl.arange(0, STEP)
        in_q = (rows < block.length) & (q.origin + rows >= 0)
        queries = load_rows(q, position, in_q, CONFIG.key_size, CONFIG.key_width)
        grads = load_rows(grad_out, position, in_q, CONFIG.value_size, CONFIG.value_width)
        high, low = masked_tile_key_bias(sums, columns, tl.where(in_tail, between, before_head), position < block_stop)
        decay = tl.load(field(sums, PREFIX) + rows)[None, :] + high[:, None]
        decay += tl.load(field(sums, PREFIX_LOW) + rows)[None, :] + low[:, None]
        logits = form_logits(row_products(keys, queries, CONFIG), logit_options, decay)
        visible = is_visible(rows[None, :], columns[:, None], window)
        weights = tl.where(visible, tl.exp2(logits - tl.load(field(sums, LSE) + rows)[None, :]), 0.0)
        delta = tl.load(field(row_data, DELTA) + rows)
        dk, dv, grad_logits = add_to_dk_and_dv(dk, dv, weights, values, queries, grads, delta, CONFIG)
        column_sum += tl.sum(grad_logits, 1)
        between += total_if_block_ends(sums, position + STEP)
    return dk, dv, column_sum


# A group of 1 is worth a kernel without the outer loop.
@triton.jit(do_not_specialize=[name for name in UNSPECIALIZED if name != "group"])
def backward_dkdv_kernel(
    k: View,
    v: View,
    q: View,
    grad_out: View,
    dk: View,
    dv: View,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
    tile_balance: tl.tensor,
    entries: tl.tensor,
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
    tiles = slots * (BLOCK // CONFIG.block_keys)
    batch_key_head, tile = assign_work(tl.program_id(0) // splits, batch_heads // group, tiles, wave)
    split = tl.program_id(0) % splits
    slot = tile * CONFIG.block_keys // BLOCK
    place = load_block(plan, batch_key_head * group, slot, slots)
    if place.number * BLOCK >= place.length:
        return
    batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
    start = place.number * BLOCK + tile * CONFIG.block_keys % BLOCK
    columns = start + tl.arange(0, CONFIG.block_keys)
    in_k = columns < place.length
    real = in_k & place.real
    keys = load_rows(head_of(k, batch, key_head, place.origin, CONFIG), start, real, CONFIG.key_size, CONFIG.key_width)
    values = load_rows(
        head_of(v, batch, key_head, place.origin, CONFIG), start, real, CONFIG.value_size, CONFIG.value_width
    )

    key_result = tl.full([CONFIG.block_keys, CONFIG.key_width], 0, tl.float32)
    value_result = tl.full([CONFIG.block_keys, CONFIG.value_width], 0, tl.float32)
    origin = place.origin - first_query
    first_member, members, _share, _shares = share_of_group(group, split, splits)
    for index in range(1 if group == 1 else members):
        member = first_member + index
        head, batch_head = key_head * group + member, batch_key_head * group + member
        sums = sequence_fields(all_sums, batch_head, slot - place.number, slots, SUM_FIELDS, BLOCK)
        row_data = sequence_fields(all_rows, batch_head, slot - place.number, slots, ROW_FIELDS, BLOCK)
        key_result, value_result, column_sum = _walk_queries(
            key_result,
            value_result,
            keys,
            values,
            head_of(q, batch, head, origin, CONFIG),
            head_of(grad_out, batch, head, origin, CONFIG),
            first_descriptor,
            second_descriptor,
            sums,
            row_data,
            load_block(plan, batch_head, slot, slots),
            start,
            window,
            logit_options,
            CONFIG,
        )
        balance = column_sum - tl.load(field(row_data, ROW_SUM) + columns, in_k & (origin + columns >= 0), 0.0)
        tl.store(field(row_data, BALANCE) + columns, balance)
        tl.store(tile_balance + batch_head.to(tl.int64) * tiles + tile, tl.sum(balance))

    key_result *= logit_options.scale
    if splits > 1:
        ENTRY_WIDTH: tl.constexpr = CONFIG.key_width + CONFIG.value_width
        own = locate_split(split, splits, batch, place.origin, key_head, tokens, heads // group)
        own_entries = own.first_entry + columns * own.entry_stride
        store_entries(entries, own_entries, in_k, key_result, ENTRY_WIDTH)
        store_entries(entries + CONFIG.key_width, own_entries, in_k, value_result, ENTRY_WIDTH)
    else:
        store_rows(head_of(dk, batch, key_head, place.origin, CONFIG), start, in_k, key_result, CONFIG.key_size)
        store_rows(head_of(dv, batch, key_head, place.origin, CONFIG), start, in_k, value_result, CONFIG.value_size)
