"""With P the softmax weights, dS[i, j] = P[i, j] (grad_out[i].v[j] - DELTA[i]) and grad_q = scale dS k.

One program owns one tile of queries of one head, and visits the keys as the forward pass does. It also leaves the
per-row terms that `backward_keys.py` needs.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, assign_work, head_of, load_rows, load_whole_tile, store_rows
from .tile_lists import DELTA, LSE, is_real, masked_tile, row_field, walk_keys, whole_tile


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "queries", "keys", "reach", "wave"])
def grad_queries_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    grad_out: tl.tuple,
    grad_q: tl.tuple,
    k_descriptor: tl.tensor_descriptor | None,
    v_descriptor: tl.tensor_descriptor | None,
    lse: tl.tensor,
    grad_lse: tl.tensor | None,
    row_terms: tl.tensor,
    row_length: tl.tensor,
    key_mask: tl.tuple | None,
    key_plan: tl.tensor | None,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    wave: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    tiles = row_length // SPEC.block_queries
    batch_head, tile = assign_work(tl.program_id(0), batch_heads, tiles, wave)
    batch, head = batch_head // heads, batch_head % heads
    start = (tiles - 1 - tile) * SPEC.block_queries
    rows = start + tl.arange(0, SPEC.block_queries)
    lse_offsets = (batch.to(tl.int64) * queries + rows) * heads + head
    log_weight = tl.load(lse + lse_offsets, rows < queries, float("-inf"))
    sees = log_weight != float("-inf")
    log_weight = tl.where(sees, log_weight * LOG2_E, float("inf"))
    walk = walk_keys(key_mask, key_plan, batch, start, tl.max(sees.to(tl.int32)) != 0, keys, reach, SPEC)
    query_tile = load_rows(head_of(q, batch, head, 0, SPEC), start, sees, SPEC.key_size, SPEC.key_width)
    grads = load_rows(head_of(grad_out, batch, head, 0, SPEC), start, sees, SPEC.value_size, SPEC.value_width)
    outputs = load_rows(head_of(out, batch, head, 0, SPEC), start, sees, SPEC.value_size, SPEC.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + lse_offsets, sees, 0.0)
    tl.store(row_field(row_terms, batch_head, row_length, LSE) + rows, log_weight)
    tl.store(row_field(row_terms, batch_head, row_length, DELTA) + rows, delta)
    k_head, v_head = head_of(k, batch, head // group, 0, SPEC), head_of(v, batch, head // group, 0, SPEC)
    log2_scale = scale * LOG2_E

    result = tl.full([SPEC.block_queries, SPEC.key_width], 0, tl.float32)
    number = whole_tile(key_plan, walk, 0)
    for index in range(walk.whole_tiles):
        position = number * SPEC.block_keys
        number = whole_tile(key_plan, walk, index + 1)
        key_tile = load_whole_tile(k_head, k_descriptor, position, SPEC.block_keys, SPEC.key_size, SPEC.key_width)
        values = load_whole_tile(v_head, v_descriptor, position, SPEC.block_keys, SPEC.value_size, SPEC.value_width)
        scores = tl.dot(query_tile, key_tile.T, input_precision=SPEC.precision)
        grad_weights = tl.dot(grads, values.T, input_precision=SPEC.precision)
        grad_logits = tl.exp2(scores * log2_scale - log_weight[:, None]) * (grad_weights - delta[:, None])
        result = tl.dot(grad_logits.to(key_tile.dtype), key_tile, result, input_precision=SPEC.precision)

    for index in tl.range(walk.masked_tiles, num_stages=1):
        position = masked_tile(key_plan, walk, index) * SPEC.block_keys
        columns = position + tl.arange(0, SPEC.block_keys)
        real_keys = is_real(key_mask, batch, columns, keys)
        key_tile = load_rows(k_head, position, real_keys, SPEC.key_size, SPEC.key_width)
        values = load_rows(v_head, position, real_keys, SPEC.value_size, SPEC.value_width)
        scores = tl.dot(query_tile, key_tile.T, input_precision=SPEC.precision)
        grad_weights = tl.dot(grads, values.T, input_precision=SPEC.precision)
        visible = real_keys[None, :] & (columns[None, :] <= (rows + reach)[:, None])
        grad_logits = tl.exp2(scores * log2_scale - log_weight[:, None]) * (grad_weights - delta[:, None])
        grad_logits = tl.where(visible, grad_logits, 0.0)
        result = tl.dot(grad_logits.to(key_tile.dtype), key_tile, result, input_precision=SPEC.precision)

    result = tl.where(sees[:, None], result * scale, 0.0)
    store_rows(head_of(grad_q, batch, head, 0, SPEC), start, rows < queries, result, SPEC.key_size)
