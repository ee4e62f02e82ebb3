"""grad_v[j] = sum_i P[i, j] grad_out[i] and grad_k[j] = scale sum_i dS[i, j] q[i]

One program owns one tile of keys of one key head. It visits the queries of every head of the group in turn, so the
group is summed in registers. Tiles are transposed: keys lie on the rows, where a hidden one spoils only its own.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, assign_work, head_of, load_rows, load_whole_tile, store_rows
from .tile_lists import DELTA, LSE, is_real, masked_tile, row_field, walk_queries, whole_tile


@triton.jit
def _accumulate(
    state: tl.tuple,
    weights: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    grads: tl.tensor,
    delta: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    grad_k, grad_v = state
    grad_v = tl.dot(weights.to(grads.dtype), grads, grad_v, input_precision=SPEC.precision)
    grad_logits = weights * (tl.dot(values, grads.T, input_precision=SPEC.precision) - delta[None, :])
    return tl.dot(grad_logits.to(queries.dtype), queries, grad_k, input_precision=SPEC.precision), grad_v


@triton.jit(do_not_specialize=["batch_heads", "heads", "queries", "keys", "reach", "wave"])
def grad_keys_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad_out: tl.tuple,
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    q_descriptor: tl.tensor_descriptor | None,
    grad_descriptor: tl.tensor_descriptor | None,
    row_terms: tl.tensor,
    row_length: tl.tensor,
    key_mask: tl.tuple | None,
    query_mask: tl.tuple | None,
    query_plan: tl.tensor | None,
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
    STEP: tl.constexpr = SPEC.block_queries
    batch_key_head, tile = assign_work(tl.program_id(0), batch_heads // group, tl.cdiv(keys, SPEC.block_keys), wave)
    batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
    start = tile * SPEC.block_keys
    columns = start + tl.arange(0, SPEC.block_keys)
    real = is_real(key_mask, batch, columns, keys)
    walk = walk_queries(query_mask, query_plan, batch, start, tl.max(real.to(tl.int32)) != 0, queries, reach, SPEC)
    key_tile = load_rows(head_of(k, batch, key_head, 0, SPEC), start, real, SPEC.key_size, SPEC.key_width)
    values = load_rows(head_of(v, batch, key_head, 0, SPEC), start, real, SPEC.value_size, SPEC.value_width)
    log2_scale = scale * LOG2_E

    state = (
        tl.full([SPEC.block_keys, SPEC.key_width], 0, tl.float32),
        tl.full([SPEC.block_keys, SPEC.value_width], 0, tl.float32),
    )
    for member in range(group):
        q_head = head_of(q, batch, key_head * group + member, 0, SPEC)
        grad_head = head_of(grad_out, batch, key_head * group + member, 0, SPEC)
        log_weights = row_field(row_terms, batch_key_head * group + member, row_length, LSE)
        deltas = row_field(row_terms, batch_key_head * group + member, row_length, DELTA)

        number = whole_tile(query_plan, walk, 0)
        for index in range(walk.whole_tiles):
            position = number * STEP
            number = whole_tile(query_plan, walk, index + 1)
            rows = position + tl.arange(0, STEP)
            query_tile = load_whole_tile(q_head, q_descriptor, position, STEP, SPEC.key_size, SPEC.key_width)
            grads = load_whole_tile(grad_head, grad_descriptor, position, STEP, SPEC.value_size, SPEC.value_width)
            log_weight, delta = tl.load(log_weights + rows), tl.load(deltas + rows)
            scores = tl.dot(key_tile, query_tile.T, input_precision=SPEC.precision)
            weights = tl.exp2(scores * log2_scale - log_weight[None, :])
            state = _accumulate(state, weights, values, query_tile, grads, delta, SPEC)

        for index in tl.range(walk.masked_tiles, num_stages=1):
            position = masked_tile(query_plan, walk, index) * STEP
            rows = position + tl.arange(0, STEP)
            log_weight, delta = tl.load(log_weights + rows), tl.load(deltas + rows)
            sees = log_weight != float("inf")
            query_tile = load_rows(q_head, position, sees, SPEC.key_size, SPEC.key_width)
            grads = load_rows(grad_head, position, sees, SPEC.value_size, SPEC.value_width)
            scores = tl.dot(key_tile, query_tile.T, input_precision=SPEC.precision)
            weights = tl.exp2(scores * log2_scale - log_weight[None, :])
            weights = tl.where(columns[:, None] <= (rows + reach)[None, :], weights, 0.0)
            state = _accumulate(state, weights, values, query_tile, grads, delta, SPEC)

    key_result, value_result = tl.where(real[:, None], state[0] * scale, 0.0), tl.where(real[:, None], state[1], 0.0)
    store_rows(head_of(grad_k, batch, key_head, 0, SPEC), start, columns < keys, key_result, SPEC.key_size)
    store_rows(head_of(grad_v, batch, key_head, 0, SPEC), start, columns < keys, value_result, SPEC.value_size)
