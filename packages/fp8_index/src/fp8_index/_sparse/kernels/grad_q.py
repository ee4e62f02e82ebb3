"""dq = scale dS k, where dS = P (dP - delta). One program holds a block of one query's heads."""

import triton
import triton.language as tl

from .operands import (
    UNSPECIALIZED,
    Table,
    View,
    find_heads,
    in_pool,
    load_features,
    load_indices,
    load_keys,
    load_parts,
    load_rows_data,
    locate_heads,
    multiply_parts,
    store_part,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def grad_q_kernel(
    q: View,
    pool: View,
    indices: Table,
    grad_out: View,
    lse: tl.tensor,
    deltas: tl.tensor,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    grad_q: tl.tensor,
) -> None:
    STEP: tl.constexpr = CONFIG.block_keys
    DTYPE: tl.constexpr = grad_q.dtype.element_ty
    query, first_head = find_heads(tl.program_id(0), CONFIG)
    heads = first_head + tl.arange(0, CONFIG.block_heads)
    rows, exists = query * CONFIG.heads + heads, heads < CONFIG.heads
    shift, delta = load_rows_data(lse, deltas, query, heads, CONFIG)
    grads = load_features(
        grad_out, locate_heads(grad_out, query, heads), exists, 0, CONFIG.value_size, CONFIG.value_width
    )
    queries = load_parts(q, locate_heads(q, query, heads), exists, CONFIG)

    of_values = tl.full([CONFIG.block_heads, CONFIG.value_width], 0, tl.float32)
    of_rest = tl.full([CONFIG.block_heads, CONFIG.rest_width], 0, tl.float32)
    next_slots = load_indices(indices, query, tl.arange(0, STEP), picks)  # A step ahead, as in `forward.py`.
    for first in range(0, picks, STEP):
        slots, next_slots = next_slots, load_indices(indices, query, first + STEP + tl.arange(0, STEP), picks)
        live = in_pool(slots, pool_rows)
        keys = load_keys(pool, slots, live, DTYPE, CONFIG)
        weights = tl.exp(multiply_parts(queries, keys) * scale - shift[:, None])
        grad_logits = tl.where(live[None, :], weights * (tl.dot(grads, keys[0].T) - delta[:, None]), 0.0).to(DTYPE)
        of_values = tl.dot(grad_logits, keys[0], of_values)
        if CONFIG.rest_size > 0:
            of_rest = tl.dot(grad_logits, keys[1], of_rest)
    targets = grad_q + rows * (CONFIG.value_size + CONFIG.rest_size)
    store_part(targets, exists, of_values * scale, CONFIG.value_size)
    if CONFIG.rest_size > 0:
        store_part(targets + CONFIG.value_size, exists, of_rest * scale, CONFIG.rest_size)
