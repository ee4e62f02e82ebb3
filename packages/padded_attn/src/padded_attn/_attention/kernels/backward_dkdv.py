"""dv = P' grad_out and dk = scale dS' q

One program owns one tile of keys of one key head. It visits the queries of every head of the group in turn, so the
group is summed in registers. Tiles are transposed: keys lie on the rows, where a hidden one spoils only its own.
With several `splits` it takes a share of the heads and of their queries.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, logits_gradient, pair_logits, through_dropout, through_softcap
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.pairs import Pairs, drop, load_bias, rescale_kept
from ..._common.attention.schedule import assign_work
from ..._common.attention.splits import locate_split, share_of_group, store_entries
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .pattern import Pattern, real_keys, sees
from .row_data import BIAS, DELTA, PADDING, row_field
from .tile_lists import Mask
from .walk import (
    SCANNED_TOKENS,
    UNSPECIALIZED,
    masked_tile,
    share_of_walk,
    survey_mask,
    walk_queries,
    whole_tile,
)


@triton.jit
def _add_queries(
    sums: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    grads: tl.tensor,
    bias: tl.tensor,
    delta: tl.tensor,
    pairs: Pairs,
    pattern: Pattern,
    options: LogitOptions,
    MASKED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds one tile to dk and dv."""
    scores = row_products(keys, queries, CONFIG)
    weights = tl.exp2(pair_logits(scores, options, load_bias(options.bias, pairs, CONFIG), bias[None, :]))
    if MASKED:
        visible = sees(pattern, pairs)
        if options.bias is not None:  # That of a hidden query may be NaN.
            visible &= bias[None, :] != float("-inf")
        weights = tl.where(visible, weights, 0.0)
    value_sum = add_product(sums[1], drop(weights, options.dropout, pairs), grads, CONFIG)
    grad_weights = through_dropout(row_products(values, grads, CONFIG), options, pairs)
    grad_logits = logits_gradient(through_softcap(weights, scores, options), grad_weights, delta[None, :])
    return add_product(sums[0], grad_logits, queries, CONFIG), value_sum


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
    row_data: tl.tensor,
    row_length: tl.tensor,
    key_mask: Mask | None,
    query_mask: Mask | None,
    query_lists: tl.tensor | None,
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
    await_earlier_kernels()
    pattern = Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    STEP: tl.constexpr = CONFIG.block_queries
    tl.static_assert(PADDING % STEP == 0, "a tile's row data is read without a mask")
    work, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    batch_key_head, tile = assign_work(work, batch_heads // group, tl.cdiv(keys, CONFIG.block_keys), wave)
    batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
    start = tile * CONFIG.block_keys
    columns = start + tl.arange(0, CONFIG.block_keys)
    real = real_keys(pattern, key_mask, batch, columns)
    key_tile = load_rows(head_of(k, batch, key_head, 0, CONFIG), start, real, CONFIG.key_size, CONFIG.key_width)
    values = load_rows(head_of(v, batch, key_head, 0, CONFIG), start, real, CONFIG.value_size, CONFIG.value_width)
    survey = survey_mask(query_mask, listed, batch, queries, tl.arange(0, SCANNED_TOKENS), STEP)
    wanted = True if key_mask is None else tl.max(real.to(tl.int32)) != 0
    first_member, members, share, shares = share_of_group(group, split, splits)
    walk = share_of_walk(
        walk_queries(query_lists, survey, pattern, columns, real, start, wanted, CONFIG), share, shares
    )

    key_sum = tl.full([CONFIG.block_keys, CONFIG.key_width], 0, tl.float32)
    value_sum = tl.full([CONFIG.block_keys, CONFIG.value_width], 0, tl.float32)
    sums = (key_sum, value_sum)
    for step in range(1 if group == 1 else members):
        member = first_member + step
        q_head = head_of(q, batch, key_head * group + member, 0, CONFIG)
        grad_head = head_of(grad_out, batch, key_head * group + member, 0, CONFIG)
        biases = row_field(row_data, batch_key_head * group + member, row_length, BIAS)
        deltas = row_field(row_data, batch_key_head * group + member, row_length, DELTA)

        number = whole_tile(query_lists, walk, 0)
        for index in range(walk.whole_tiles):
            position = number * STEP
            number = whole_tile(query_lists, walk, index + 1)
            rows = position + tl.arange(0, STEP)
            query_tile = load_whole_tile(q_head, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
            grads = load_whole_tile(grad_head, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
            bias, delta = tl.load(biases + rows), tl.load(deltas + rows)
            pairs = Pairs(batch, key_head * group + member, rows[None, :], columns[:, None])
            sums = _add_queries(
                sums, key_tile, values, query_tile, grads, bias, delta, pairs, pattern, logit_options, False, CONFIG
            )

        for index in tl.range(walk.masked_tiles, num_stages=1):
            position = masked_tile(query_lists, walk, index) * STEP
            rows = position + tl.arange(0, STEP)
            bias, delta = tl.load(biases + rows), tl.load(deltas + rows)
            live = bias != float("-inf")
            query_tile = load_rows(q_head, position, live, CONFIG.key_size, CONFIG.key_width)
            grads = load_rows(grad_head, position, live, CONFIG.value_size, CONFIG.value_width)
            pairs = Pairs(batch, key_head * group + member, rows[None, :], columns[:, None])
            sums = _add_queries(
                sums, key_tile, values, query_tile, grads, bias, delta, pairs, pattern, logit_options, True, CONFIG
            )

    key_sum = tl.where(real[:, None], sums[0] * logit_options.scale, 0.0)
    value_sum = tl.where(real[:, None], rescale_kept(sums[1], logit_options.dropout), 0.0)
    if splits == 1:
        store_rows(head_of(dk, batch, key_head, 0, CONFIG), start, columns < keys, key_sum, CONFIG.key_size)
        store_rows(head_of(dv, batch, key_head, 0, CONFIG), start, columns < keys, value_sum, CONFIG.value_size)
    else:
        ENTRY_WIDTH: tl.constexpr = CONFIG.key_width + CONFIG.value_width
        own = locate_split(split, splits, batch, columns, key_head, keys, heads // group).first_entry
        store_entries(entries, own, columns < keys, key_sum, ENTRY_WIDTH)
        store_entries(entries + CONFIG.key_width, own, columns < keys, value_sum, ENTRY_WIDTH)
