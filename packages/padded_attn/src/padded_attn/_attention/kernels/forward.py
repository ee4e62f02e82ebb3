"""out[i] = sum over the visible j of softmax_j(scale q[i].k[j]) v[j]

One program owns one tile of queries of one head. It visits the whole key tiles without a mask, then those that need
one. A hidden token is never read. With several `splits` it takes a share of the tiles, and leaves `partials` for
`combine.py`.
"""

import triton
import triton.language as tl

from ..._common.attention.logits import LOG2_E, LogitOptions, form_logits
from ..._common.attention.matmuls import row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.softmax import SoftmaxState, add_tile, finish_rows, start_softmax
from ..._common.attention.splits import Partials, store_split
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .tile_lists import Mask, is_real
from .walk import UNSPECIALIZED, is_in_order, masked_tile, walk_keys, whole_tile


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    first_descriptor: tl.tensor_descriptor | None,
    second_descriptor: tl.tensor_descriptor | None,
    lse: tl.tensor,
    partials: Partials | None,
    splits: tl.tensor,
    query_mask: Mask | None,
    key_mask: Mask | None,
    key_lists: tl.tensor | None,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal_offset: tl.tensor,
    wave: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
    GROUPS_AS_QUERIES: tl.constexpr,
) -> None:
    """With GROUPS_AS_QUERIES, `lse` is laid out as `[B, heads, queries]`."""
    STEP: tl.constexpr = CONFIG.block_keys
    split = tl.program_id(0) % splits
    tiles = tl.cdiv(queries, CONFIG.block_queries)
    batch_head, tile = assign_work(tl.program_id(0) // splits, batch_heads, tiles, wave)
    batch, head = batch_head // heads, batch_head % heads
    start = (tiles - 1 - tile) * CONFIG.block_queries
    rows = start + tl.arange(0, CONFIG.block_queries)
    real = is_real(query_mask, batch, rows, queries)
    walk = walk_keys(key_mask, key_lists, batch, start, tl.max(real.to(tl.int32)) != 0, keys, causal_offset, CONFIG)
    query_tile = load_rows(head_of(q, batch, head, 0, CONFIG), start, real, CONFIG.key_size, CONFIG.key_width)
    k_head, v_head = head_of(k, batch, head // group, 0, CONFIG), head_of(v, batch, head // group, 0, CONFIG)

    state = start_softmax(CONFIG.block_queries, CONFIG.value_width)
    # Each tile's number is read a step early. Otherwise Triton would spend half of the pipeline's depth on it.
    share = tl.cdiv(walk.whole_tiles, splits)
    first = tl.minimum(split * share, walk.whole_tiles)
    number = whole_tile(key_lists, walk, first)
    for index in range(first, tl.minimum(first + share, walk.whole_tiles)):
        position = number * STEP
        number = whole_tile(key_lists, walk, index + 1)
        key_tile = load_whole_tile(k_head, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        values = load_whole_tile(v_head, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        state = add_tile(state, form_logits(row_products(query_tile, key_tile, CONFIG), logit_options), values, CONFIG)

    for index in tl.range(splits - 1 - split, walk.masked_tiles, splits, num_stages=1):
        position = masked_tile(key_lists, walk, index) * STEP
        columns = position + tl.arange(0, STEP)
        real_keys = is_real(key_mask, batch, columns, keys)
        key_tile = load_rows(k_head, position, real_keys, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, real_keys, CONFIG.value_size, CONFIG.value_width)
        logits = form_logits(row_products(query_tile, key_tile, CONFIG), logit_options)
        visible = real_keys[None, :] & is_in_order(rows[:, None], columns[None, :], causal_offset)
        state = add_tile(state, tl.where(visible, logits, float("-inf")), values, CONFIG)

    offsets = batch.to(tl.int64) * queries * heads
    if GROUPS_AS_QUERIES:
        offsets += head * queries + rows
    else:
        offsets += rows.to(tl.int64) * heads + head
    if partials is None:
        finished = finish_rows(state.row_max, state.row_sum, real)
        tl.store(lse + offsets, tl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf")), rows < queries)
        result = tl.where(finished.live[:, None], state.out * finished.factor[:, None], 0.0)
        store_rows(head_of(out, batch, head, 0, CONFIG), start, rows < queries, result, CONFIG.value_size)
    else:
        state = SoftmaxState(state.out, state.row_max, tl.where(real, state.row_sum, 0.0))
        store_split(partials, offsets * splits + split, rows < queries, state)
