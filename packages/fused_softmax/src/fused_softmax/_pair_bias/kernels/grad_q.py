"""dq = scale dS k, where dS = P (dP - delta) is the logits' gradient and delta is each query's out . grad_out.

One program holds a tile of queries of one head of one row. It leaves their deltas for the other two kernels.
"""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    UNSPECIALIZED,
    View,
    add_product,
    find_tile,
    form_logits,
    load_bias,
    load_statistics,
    load_tokens,
    padded,
    products,
    recompute_weights,
    store_tokens,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def grad_q_kernel(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    out: View,
    grad_q: View,
    statistics: tl.tensor,
    deltas: tl.tensor,
    bias: tl.tensor | None,
    masks: tl.tensor,
    stops: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = CONFIG.block_queries
    STEP: tl.constexpr = CONFIG.block_keys
    place, first_query = find_tile(rows, heads, padded(queries), ROWS)
    tokens = first_query + tl.arange(0, ROWS)
    exists, stop = tokens < queries, tl.load(stops + place.batch_row)
    query_tile = load_tokens(q, place, first_query, exists, CONFIG)
    grads = load_tokens(grad_out, place, first_query, exists, CONFIG)
    delta = tl.sum(grads.to(tl.float32) * load_tokens(out, place, first_query, exists, CONFIG).to(tl.float32), 1)
    tl.store(deltas + place.number * padded(queries) + tokens, delta)
    row_max, log_sum = load_statistics(statistics, place, queries, tokens)

    total = tl.full([ROWS, CONFIG.width], 0, tl.float32)
    row_mask = masks + place.batch_row * padded(keys) + tl.arange(0, STEP)
    next_mask = tl.load(row_mask)  # A step ahead, as in `attend.py`.
    for first in range(0, tl.where(first_query < queries, stop, 0), STEP):
        mask, next_mask = next_mask, tl.load(row_mask + tl.minimum(first + STEP, padded(keys) - STEP))
        key_tile = load_tokens(k, place, first, mask != HIDDEN, CONFIG)
        values = load_tokens(v, place, first, first + tl.arange(0, STEP) < keys, CONFIG)
        pairs = load_bias(bias, place, heads, (first_query, queries), (first, keys), ROWS, STEP)
        logits = form_logits(products(query_tile, key_tile, CONFIG), scale, pairs, mask[None, :], CONFIG)
        weights = recompute_weights(logits, row_max[:, None], log_sum[:, None])
        grad_logits = weights * (products(grads, values, CONFIG) - delta[:, None])
        total = add_product(total, tl.where(mask[None, :] != HIDDEN, grad_logits, 0.0), key_tile, CONFIG)
    store_tokens(grad_q, place, first_query, exists, total * scale, CONFIG)
