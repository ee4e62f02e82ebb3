"""dq = scale dS k

One program owns one tile of queries of one head, and visits the keys as the forward pass does. It also leaves the
`row_data` that `backward_dkdv.py` needs.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, logits_gradient, pair_logits, through_dropout, through_softcap
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.pairs import Pairs, load_bias
from ..._common.attention.schedule import assign_work
from ..._common.attention.splits import locate_split, store_entries
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .pattern import Pattern, real_keys, sees
from .row_data import PADDING, make_row_data
from .tile_lists import Mask
from .walk import (
    SCANNED_TOKENS,
    UNSPECIALIZED,
    masked_tile,
    share_of_walk,
    survey_mask,
    walk_keys,
    whole_tile,
)


@triton.jit
def _grad_logits(
    queries: tl.tensor,
    grads: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    delta: tl.tensor,
    pairs: Pairs,
    options: LogitOptions,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    scores, grad_weights = row_products(queries, keys, CONFIG), row_products(grads, values, CONFIG)
    weights = tl.exp2(pair_logits(scores, options, load_bias(options.bias, pairs, CONFIG), bias[:, None]))
    grad_weights = through_dropout(grad_weights, options, pairs)
    return logits_gradient(through_softcap(weights, scores, options), grad_weights, delta[:, None])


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
    lse: tl.tensor,
    grad_lse: tl.tensor | None,
    row_data: tl.tensor,
    row_length: tl.tensor,
    key_mask: Mask | None,
    key_lists: tl.tensor | None,
    listed: tl.tensor,
    entries: tl.tensor,
    splits: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal_offset: tl.tensor,
    window: tl.tensor | None,
    query_segments: tl.tensor | None,
    key_segments: tl.tensor | None,
    wave: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> None:
    tl.static_assert(PADDING % CONFIG.block_queries == 0, "the tiles must cover the padded rows exactly")
    await_earlier_kernels()
    pattern = Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    STEP: tl.constexpr = CONFIG.block_keys
    tiles = row_length // CONFIG.block_queries
    batch_head, tile = assign_work(tl.program_id(0) // splits, batch_heads, tiles, wave)
    batch, head = batch_head // heads, batch_head % heads
    start = (tiles - 1 - tile) * CONFIG.block_queries
    rows = start + tl.arange(0, CONFIG.block_queries)
    live, bias, delta, grads = make_row_data(
        row_data, row_length, out, grad_out, lse, grad_lse, batch, head, start, queries, heads, CONFIG
    )
    query_tile = load_rows(head_of(q, batch, head, 0, CONFIG), start, live, CONFIG.key_size, CONFIG.key_width)
    survey = survey_mask(key_mask, listed, batch, keys, tl.arange(0, SCANNED_TOKENS), STEP)
    wanted, split = tl.max(live.to(tl.int32)) != 0, tl.program_id(0) % splits
    walk = walk_keys(key_lists, survey, pattern, rows, live, start, start + CONFIG.block_queries - 1, wanted, CONFIG)
    walk = share_of_walk(walk, split, splits)
    k_head, v_head = head_of(k, batch, head // group, 0, CONFIG), head_of(v, batch, head // group, 0, CONFIG)

    result = tl.full([CONFIG.block_queries, CONFIG.key_width], 0, tl.float32)
    number = whole_tile(key_lists, walk, 0)
    for index in range(walk.whole_tiles):
        position = number * STEP
        number = whole_tile(key_lists, walk, index + 1)
        key_tile = load_whole_tile(k_head, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        values = load_whole_tile(v_head, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        pairs = Pairs(batch, head, rows[:, None], position + tl.arange(0, STEP)[None, :])
        grad_logits = _grad_logits(query_tile, grads, key_tile, values, bias, delta, pairs, logit_options, CONFIG)
        result = add_product(result, grad_logits, key_tile, CONFIG)

    for index in tl.range(walk.masked_tiles, num_stages=1):
        position = masked_tile(key_lists, walk, index) * STEP
        columns = position + tl.arange(0, STEP)
        present = real_keys(pattern, key_mask, batch, columns)
        key_tile = load_rows(k_head, position, present, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, present, CONFIG.value_size, CONFIG.value_width)
        pairs = Pairs(batch, head, rows[:, None], columns[None, :])
        grad_logits = _grad_logits(query_tile, grads, key_tile, values, bias, delta, pairs, logit_options, CONFIG)
        visible = present[None, :] & sees(pattern, pairs)
        result = add_product(result, tl.where(visible, grad_logits, 0.0), key_tile, CONFIG)

    result = tl.where(live[:, None], result * logit_options.scale, 0.0)
    if splits == 1:
        store_rows(head_of(dq, batch, head, 0, CONFIG), start, rows < queries, result, CONFIG.key_size)
    else:
        own = locate_split(split, splits, batch, rows, head, queries, heads).first_entry
        store_entries(entries, own, rows < queries, result, CONFIG.key_width)
