"""dv = P' grad_out and dk = scale dS' q

One program owns one tile of keys of one key head. It visits the queries of every head of the group in turn, so the
group is summed in registers. Tiles are transposed: keys lie on the rows, where a hidden one spoils only its own.
"""

import triton
import triton.language as tl

from ..._common.attention.logits import LogitOptions, form_logits
from ..._common.attention.matmuls import add_to_dk_and_dv, row_products
from ..._common.attention.schedule import assign_work
from ..._common.attention.tiles import View, head_of, load_rows, load_whole_tile, store_rows
from .row_data import BIAS, DELTA, PADDING, row_field
from .tile_lists import Mask, is_real
from .walk import UNSPECIALIZED, is_in_order, masked_tile, walk_queries, whole_tile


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
    STEP: tl.constexpr = CONFIG.block_queries
    tl.static_assert(PADDING % STEP == 0, "a tile's row data is read without a mask")
    batch_key_head, tile = assign_work(tl.program_id(0), batch_heads // group, tl.cdiv(keys, CONFIG.block_keys), wave)
    batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
    start = tile * CONFIG.block_keys
    columns = start + tl.arange(0, CONFIG.block_keys)
    real = is_real(key_mask, batch, columns, keys)
    wanted = tl.max(real.to(tl.int32)) != 0
    walk = walk_queries(query_mask, query_lists, batch, start, wanted, queries, causal_offset, CONFIG)
    key_tile = load_rows(head_of(k, batch, key_head, 0, CONFIG), start, real, CONFIG.key_size, CONFIG.key_width)
    values = load_rows(head_of(v, batch, key_head, 0, CONFIG), start, real, CONFIG.value_size, CONFIG.value_width)

    key_sum = tl.full([CONFIG.block_keys, CONFIG.key_width], 0, tl.float32)
    value_sum = tl.full([CONFIG.block_keys, CONFIG.value_width], 0, tl.float32)
    for member in range(group):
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
            weights = tl.exp2(form_logits(row_products(key_tile, query_tile, CONFIG), logit_options, bias[None, :]))
            key_sum, value_sum, _ = add_to_dk_and_dv(
                key_sum, value_sum, weights, values, query_tile, grads, delta, CONFIG
            )

        for index in tl.range(walk.masked_tiles, num_stages=1):
            position = masked_tile(query_lists, walk, index) * STEP
            rows = position + tl.arange(0, STEP)
            bias, delta = tl.load(biases + rows), tl.load(deltas + rows)
            live = bias != float("-inf")
            query_tile = load_rows(q_head, position, live, CONFIG.key_size, CONFIG.key_width)
            grads = load_rows(grad_head, position, live, CONFIG.value_size, CONFIG.value_width)
            weights = tl.exp2(form_logits(row_products(key_tile, query_tile, CONFIG), logit_options, bias[None, :]))
            weights = tl.where(is_in_order(rows[None, :], columns[:, None], causal_offset), weights, 0.0)
            key_sum, value_sum, _ = add_to_dk_and_dv(
                key_sum, value_sum, weights, values, query_tile, grads, delta, CONFIG
            )

    key_sum = tl.where(real[:, None], key_sum * logit_options.scale, 0.0)
    value_sum = tl.where(real[:, None], value_sum, 0.0)
    store_rows(head_of(dk, batch, key_head, 0, CONFIG), start, columns < keys, key_sum, CONFIG.key_size)
    store_rows(head_of(dv, batch, key_head, 0, CONFIG), start, columns < keys, value_sum, CONFIG.value_size)
