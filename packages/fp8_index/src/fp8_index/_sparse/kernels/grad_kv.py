"""A key gets scale dS' q, and its values P' grad_out too. One program holds a block of one query's heads.

Keys lie on the tiles' rows. Whatever a skipped one gathers is dropped.
"""

import triton
import triton.language as tl

from .key_sums import KeySums, add_to_keys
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
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def grad_kv_kernel(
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
    sums: KeySums,
) -> None:
    STEP: tl.constexpr = CONFIG.block_keys
    DTYPE: tl.constexpr = q.pointer.dtype.element_ty
    SIZE: tl.constexpr = CONFIG.value_size + CONFIG.rest_size
    query, first_head = find_heads(tl.program_id(0), CONFIG)
    heads = first_head + tl.arange(0, CONFIG.block_heads)
    exists = heads < CONFIG.heads
    shift, delta = load_rows_data(lse, deltas, query, heads, CONFIG)
    grad_rows = locate_heads(grad_out, query, heads)
    queries = load_parts(q, locate_heads(q, query, heads), exists, CONFIG)
    next_slots = load_indices(indices, query, tl.arange(0, STEP), picks)  # A step ahead, as in `forward.py`.
    for first in range(0, picks, STEP):
        slots, next_slots = next_slots, load_indices(indices, query, first + STEP + tl.arange(0, STEP), picks)
        live = in_pool(slots, pool_rows)
        keys = load_keys(pool, slots, live, DTYPE, CONFIG)
        weights = tl.exp(multiply_parts(keys, queries) * scale - shift[None, :])
        # Read anew at each step. Held in both its orientations, it would overflow a consumer card's shared memory.
        grads = load_features(grad_out, grad_rows, exists, 0, CONFIG.value_size, CONFIG.value_width)
        grad_scores = (weights * (tl.dot(keys[0], grads.T) - delta[None, :]) * scale).to(DTYPE)
        if CONFIG.rest_size > 0:
            add_to_keys(
                sums,
                slots,
                live,
                tl.dot(grad_scores, queries[1]),
                tl.arange(0, CONFIG.rest_width) + CONFIG.value_size,
                SIZE,
                SIZE,
            )
        of_values = tl.dot(grad_scores, queries[0], tl.dot(weights.to(DTYPE), grads))
        add_to_keys(sums, slots, live, of_values, tl.arange(0, CONFIG.value_width), CONFIG.value_size, SIZE)
