"""out[i] = sum over the visible j of softmax_j(scale q[i].k[j]) v[j]

One program owns one tile of *rows* of one key head: its queries, each with all the heads of the group, which so read
the keys only once. It visits the whole key tiles without a mask, then those that need one. A hidden token is never
read. With several `splits` it takes a share of the tiles, and leaves `partials` for `combine.py`.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import (
    LOG2_E,
    LogitOptions,
    pair_logits,
)
from ..._common.attention.matmuls import row_products
from ..._common.attention.pairs import Pairs, load_bias, rescale_kept
from ..._common.attention.schedule import assign_work
from ..._common.attention.softmax import SoftmaxState, add_tile, finish_rows, start_from_sinks, start_softmax
from ..._common.attention.splits import Partials, store_split
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .pattern import Pattern, real_keys, real_queries, sees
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


@triton.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    lse: tl.tensor,
    partials: Partials,
    splits: tl.tensor,
    query_mask: Mask | None,
    key_mask: Mask | None,
    key_lists: tl.tensor | None,
    listed: tl.tensor,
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
    STEP: tl.constexpr = CONFIG.block_keys
    split, key_heads = tl.program_id(0) % splits, heads // group
    tiles = tl.cdiv(queries.to(tl.int64) * group, CONFIG.block_queries).to(tl.int32)
    batch_key_head, tile = assign_work(tl.program_id(0) // splits, batch_heads // group, tiles, wave)
    batch, key_head = batch_key_head // key_heads, batch_key_head % key_heads
    start = (tiles - 1 - tile).to(tl.int64) * CONFIG.block_queries
    first_token, first_member = (start // group).to(tl.int32), (start % group).to(tl.int32)
    rows = first_member + tl.arange(0, CONFIG.block_queries)
    tokens, row_heads = first_token + rows // group, key_head * group + rows % group
    real = real_queries(pattern, query_mask, batch, tokens)
    query_tile = load_rows(head_of(q, batch, row_heads, tokens, CONFIG), None, real, CONFIG.key_size, CONFIG.key_width)
    survey = survey_mask(key_mask, listed, batch, keys, tl.arange(0, SCANNED_TOKENS), STEP)
    last_token = tl.minimum(first_token + (first_member + CONFIG.block_queries - 1) // group, queries - 1)
    wanted = True if query_mask is None else tl.max(real.to(tl.int32)) != 0
    walk = walk_keys(key_lists, survey, pattern, tokens, real, first_token, last_token, wanted, CONFIG)
    walk = share_of_walk(walk, split, splits)
    k_head, v_head = head_of(k, batch, key_head, 0, CONFIG), head_of(v, batch, key_head, 0, CONFIG)

    bias, dropout = logit_options.bias, logit_options.dropout
    state = start_softmax(CONFIG.block_queries, CONFIG.value_width)
    if logit_options.sinks is not None:
        state = SoftmaxState(state.out, *start_from_sinks(logit_options.sinks, row_heads, split))
    # Each tile's number is read a step early. Otherwise Triton would spend half of the pipeline's depth on it.
    number = whole_tile(key_lists, walk, 0)
    for index in range(walk.whole_tiles):
        position = number * STEP
        number = whole_tile(key_lists, walk, index + 1)
        key_tile = load_whole_tile(k_head, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        values = load_whole_tile(v_head, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        pairs = Pairs(batch, row_heads[:, None], tokens[:, None], position + tl.arange(0, STEP)[None, :])
        logits = pair_logits(row_products(query_tile, key_tile, CONFIG), logit_options, load_bias(bias, pairs, CONFIG))
        state = add_tile(state, logits, values, CONFIG, None, dropout, pairs)

    for index in tl.range(walk.masked_tiles, num_stages=1):
        position = masked_tile(key_lists, walk, index) * STEP
        columns = position + tl.arange(0, STEP)
        present = real_keys(pattern, key_mask, batch, columns)
        key_tile = load_rows(k_head, position, present, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, present, CONFIG.value_size, CONFIG.value_width)
        pairs = Pairs(batch, row_heads[:, None], tokens[:, None], columns[None, :])
        logits = pair_logits(row_products(query_tile, key_tile, CONFIG), logit_options, load_bias(bias, pairs, CONFIG))
        logits = tl.where(present[None, :] & sees(pattern, pairs), logits, float("-inf"))
        state = add_tile(state, logits, values, CONFIG, None, dropout, pairs)

    state = SoftmaxState(rescale_kept(state.out, dropout), state.row_max, state.row_sum)
    offsets, exists = (batch.to(tl.int64) * queries + tokens) * heads + row_heads, tokens < queries
    if splits == 1:
        finished = finish_rows(state.row_max, state.row_sum, real)
        tl.store(lse + offsets, tl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf")), exists)
        result = tl.where(finished.live[:, None], state.out * finished.factor[:, None], 0.0)
        store_rows(head_of(out, batch, row_heads, tokens, CONFIG), None, exists, result, CONFIG.value_size)
    else:
        own = SoftmaxState(state.out, state.row_max, tl.where(real, state.row_sum, 0.0))
        store_split(partials, offsets.to(tl.int32) * splits + split, exists, own)
