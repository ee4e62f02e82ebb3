"""dq = scale dS k

One program owns one tile of queries of one head, and visits the keys as the forward pass does. It also leaves the
`row_data` that `backward_dkdv.py` needs.
"""

import triton
import triton.language as tl

from ..._common.attention.logits import LOG2_E, LogitOptions, form_logits, logits_gradient
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .row_data import BIAS, DELTA, PADDING, row_field
from .tile_lists import Mask, is_real
from .walk import UNSPECIALIZED, is_in_order, masked_tile, walk_keys, whole_tile


@triton.jit
def _grad_logits(
    queries: tl.tensor,
    grads: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    delta: tl.tensor,
    options: LogitOptions,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    scores, grad_weights = row_products(queries, keys, CONFIG), row_products(grads, values, CONFIG)
    return logits_gradient(tl.exp2(form_logits(scores, options, bias[:, None])), grad_weights, delta[:, None])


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
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal_offset: tl.tensor,
    wave: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> None:
    tl.static_assert(PADDING % CONFIG.block_queries == 0, "the tiles must cover the padded rows exactly")
    STEP: tl.constexpr = CONFIG.block_keys
    tiles = row_length // CONFIG.block_queries
    batch_head, tile = assign_work(tl.program_id(0), batch_heads, tiles, wave)
    batch, head = batch_head // heads, batch_head % heads
    start = (tiles - 1 - tile) * CONFIG.block_queries
    rows = start + tl.arange(0, CONFIG.block_queries)
    lse_offsets = (batch.to(tl.int64) * queries + rows) * heads + head
    row_lse = tl.load(lse + lse_offsets, rows < queries, float("-inf"))
    live = row_lse != float("-inf")
    bias = tl.where(live, row_lse * -LOG2_E, float("-inf"))
    walk = walk_keys(key_mask, key_lists, batch, start, tl.max(live.to(tl.int32)) != 0, keys, causal_offset, CONFIG)
    query_tile = load_rows(head_of(q, batch, head, 0, CONFIG), start, live, CONFIG.key_size, CONFIG.key_width)
    grads = load_rows(head_of(grad_out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    outputs = load_rows(head_of(out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + lse_offsets, live, 0.0)
    tl.store(row_field(row_data, batch_head, row_length, BIAS) + rows, bias)
    tl.store(row_field(row_data, batch_head, row_length, DELTA) + rows, delta)
    k_head, v_head = head_of(k, batch, head // group, 0, CONFIG), head_of(v, batch, head // group, 0, CONFIG)

    result = tl.full([CONFIG.block_queries, CONFIG.key_width], 0, tl.float32)
    number = whole_tile(key_lists, walk, 0)
    for index in range(walk.whole_tiles):
        position = number * STEP
        number = whole_tile(key_lists, walk, index + 1)
        key_tile = load_whole_tile(k_head, first_descriptor, position, STEP, CONFIG.key_size, CONFIG.key_width)
        values = load_whole_tile(v_head, second_descriptor, position, STEP, CONFIG.value_size, CONFIG.value_width)
        grad_logits = _grad_logits(query_tile, grads, key_tile, values, bias, delta, logit_options, CONFIG)
        result = add_product(result, grad_logits, key_tile, CONFIG)

    for index in tl.range(walk.masked_tiles, num_stages=1):
        position = masked_tile(key_lists, walk, index) * STEP
        columns = position + tl.arange(0, STEP)
        real_keys = is_real(key_mask, batch, columns, keys)
        key_tile = load_rows(k_head, position, real_keys, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, real_keys, CONFIG.value_size, CONFIG.value_width)
        grad_logits = _grad_logits(query_tile, grads, key_tile, values, bias, delta, logit_options, CONFIG)
        visible = real_keys[None, :] & is_in_order(rows[:, None], columns[None, :], causal_offset)
        result = add_product(result, tl.where(visible, grad_logits, 0.0), key_tile, CONFIG)

    result = tl.where(live[:, None], result * logit_options.scale, 0.0)
    store_rows(head_of(dq, batch, head, 0, CONFIG), start, rows < queries, result, CONFIG.key_size)
