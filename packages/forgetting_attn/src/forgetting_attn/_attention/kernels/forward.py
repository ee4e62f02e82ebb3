"""out[i] = sum over j of softmax_j(scale q[i].k[j] + g[j+1] + ... + g[i]) v[j]

One program owns one tile of queries of one head. It walks the key tiles backwards from the diagonal block, adding up
the gates as it goes, and ends with the tiles that need a mask. With several `splits` it takes a share of the keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.softmax import NO_LOGIT, SAFE_ROW_SUM, SoftmaxState, add_tile, finish_rows, start_softmax
from ..._common.attention.splits import Partials, locate_split, store_split
from ..._common.attention.tiles import Head, View, head_of, load_rows, load_whole_tile, store_rows
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    SUFFIX,
    SUM_FIELDS,
    UNSPECIALIZED,
    Fields,
    field,
    is_visible,
    key_range,
    load_block,
    masked_tile_key_bias,
    masked_tile_start,
    sequence_fields,
    share_of_keys,
    total_if_block_starts,
    totals_of_nearer_splits,
)


class _Walk(NamedTuple):
    queries: tl.tensor
    k: Head
    v: Head
    k_descriptor: tl.tensor_descriptor | None
    v_descriptor: tl.tensor_descriptor | None
    sums: Fields
    logit_options: LogitOptions


@triton.jit
def _whole_tiles(
    state: SoftmaxState, walk: _Walk, start: tl.tensor, stop: tl.tensor, CONFIG: tl.constexpr, ONLINE: tl.constexpr
) -> tuple[SoftmaxState, tl.tensor, tl.tensor]:
    """Keys from `stop` back to `start`, with logits that lack each row's PREFIX.

    Also returns the gates passed and, unless ONLINE, each row's largest weight.
    """
    STEP: tl.constexpr = CONFIG.block_keys
    between, largest = 0.0, tl.zeros_like(state.row_sum)
    for index in range((stop - start) // STEP):
        position = stop - (index + 1) * STEP
        keys = load_whole_tile(walk.k, walk.k_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        values = load_whole_tile(walk.v, walk.v_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        suffix = tl.load(field(walk.sums, SUFFIX) + position + tl.arange(0, STEP))
        total = total_if_block_starts(walk.sums, position)
        scores = row_products(walk.queries, keys, CONFIG)
        if ONLINE:
            state = add_tile(state, form_logits(scores, walk.logit_options, suffix[None, :]), values, CONFIG, between)
        else:
            weights = tl.exp2(form_logits(scores, walk.logit_options, (suffix + between)[None, :]))
            row_sum, largest = state.row_sum + tl.sum(weights, 1), tl.maximum(largest, tl.max(weights, 1))
            state = SoftmaxState(add_product(state.out, weights, values, CONFIG), state.row_max, row_sum)
        between += total
    return state, between, largest


@triton.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    partials: Partials,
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
    q_head = head_of(q, batch, head, block.origin - first_query, CONFIG)
    k_head = head_of(k, batch, head // group, block.origin, CONFIG)
    v_head = head_of(v, batch, head // group, block.origin, CONFIG)
    sums = sequence_fields(all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
    start = block.number * BLOCK + slot_position % BLOCK
    rows = start + tl.arange(0, CONFIG.block_queries)
    in_q = (rows < block.length) & (block.origin + rows >= first_query)
    queries = load_rows(q_head, start, in_q & block.real, CONFIG.key_size, CONFIG.key_width)
    keys = share_of_keys(key_range(block, start, first_query, window, CONFIG), split, splits, CONFIG.block_keys, False)
    walk = _Walk(queries, k_head, v_head, first_descriptor, second_descriptor, sums, logit_options)

    state = start_softmax(CONFIG.block_queries, CONFIG.value_width)
    online_start = keys.whole_start
    between = 0.0
    if CONFIG.optimistic:
        # bf16 weights have float32's range, so they need no running maximum unless the logits are extreme. The row sum
        # shows afterwards whether they were.
        tl.static_assert(queries.dtype == tl.bfloat16, "optimistic weights need float32's range")
        state, between, largest = _whole_tiles(state, walk, keys.whole_start, keys.whole_stop, CONFIG, False)
        safe = tl.min(((state.row_sum > 1 / SAFE_ROW_SUM) & (state.row_sum < SAFE_ROW_SUM)).to(tl.int32)) == 1
        # The finished rows go on as a state whose row sum is 1.
        so_far = finish_rows(0.0, state.row_sum, True, largest)
        state = SoftmaxState(
            tl.where(safe, state.out * so_far.factor[:, None], 0.0),
            tl.where(safe, so_far.lse, NO_LOGIT),
            tl.zeros_like(largest) + safe.to(tl.float32),
        )
        online_start = tl.where(safe, keys.whole_stop, online_start)
        between = tl.where(safe, between, 0.0)
    state, passed, _largest = _whole_tiles(state, walk, online_start, keys.whole_stop, CONFIG, True)
    nearer = totals_of_nearer_splits(sums, keys, tl.arange(0, 128))
    between += passed + nearer

    prefix, prefix_low = tl.load(field(sums, PREFIX) + rows), tl.load(field(sums, PREFIX_LOW) + rows)
    state = SoftmaxState(state.out, state.row_max + nearer + prefix, state.row_sum)
    for index in tl.range(keys.masked_tiles, num_stages=1):
        position = masked_tile_start(keys, index, CONFIG.block_keys)
        columns = position + tl.arange(0, CONFIG.block_keys)
        key_tile = load_rows(k_head, position, columns < block.length, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, columns < block.length, CONFIG.value_size, CONFIG.value_width)
        high, low = masked_tile_key_bias(sums, columns, between, position >= keys.diagonal_start)
        decay = (prefix[:, None] + high[None, :]) + (prefix_low[:, None] + low[None, :])
        logits = form_logits(row_products(queries, key_tile, CONFIG), logit_options, decay)
        visible = is_visible(rows[:, None], columns[None, :], window)
        state = add_tile(state, tl.where(visible, logits, float("-inf")), values, CONFIG)
        between += total_if_block_starts(sums, position)

    if splits > 1:
        own = locate_split(split, splits, batch, block.origin - first_query, head, tokens, heads)
        store_split(partials, own.first_entry + rows * own.entry_stride, in_q, state)
        return
    finished = finish_rows(state.row_max, state.row_sum, in_q & block.real)
    tl.store(field(sums, LSE) + rows, tl.where(finished.live, finished.lse, float("inf")))
    result = state.out * tl.where(finished.live, finished.factor, 0.0)[:, None]
    store_rows(head_of(out, batch, head, block.origin - first_query, CONFIG), start, in_q, result, CONFIG.value_size)
