"""dq = scale dS k, where dS = P (dP - delta) is the logits' gradient and delta is each query's out . grad_out.

One program holds a tile of queries of one head of one row. It leaves their deltas for the other two kernels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    UNSPECIALIZED,
    Place,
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


class _Queries(NamedTuple):
    place: Place
    first: tl.tensor
    q: tl.tensor
    grad_out: tl.tensor
    row_max: tl.tensor
    log_sum: tl.tensor


@triton.jit
def _grad_logits(
    held: _Queries,
    delta: tl.tensor,
    k: View,
    v: View,
    bias: tl.tensor | None,
    sizes: tl.tuple,
    scale: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the tile of keys that begins at `first`, which it also returns."""
    STEP: tl.constexpr = CONFIG.block_keys
    heads, queries, keys = sizes
    key_tile = load_tokens(k, held.place, first, mask != HIDDEN, CONFIG)
    values = load_tokens(v, held.place, first, first + tl.arange(0, STEP) < keys, CONFIG)
    pairs = load_bias(bias, held.place, heads, (held.first, queries), (first, keys), CONFIG.block_queries, STEP)
    logits = form_logits(products(held.q, key_tile, CONFIG), scale, pairs, mask[None, :], CONFIG)
    weights = recompute_weights(logits, held.row_max[:, None], held.log_sum[:, None])
    grad_logits = weights * (products(held.grad_out, values, CONFIG) - delta[:, None])
    return tl.where(mask[None, :] != HIDDEN, grad_logits, 0.0), key_tile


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
    exists, stop = tokens < queries, tl.where(first_query < queries, tl.load(stops + place.batch_row), 0)
    query_tile = load_tokens(q, place, first_query, exists, CONFIG)
    grads = load_tokens(grad_out, place, first_query, exists, CONFIG)
    delta = tl.sum(grads.to(tl.float32) * load_tokens(out, place, first_query, exists, CONFIG).to(tl.float32), 1)
    row_max, log_sum = load_statistics(statistics, place, queries, tokens)
    held, sizes = _Queries(place, first_query, query_tile, grads, row_max, log_sum), (heads, queries, keys)
    row_mask = masks + place.batch_row * padded(keys) + tl.arange(0, STEP)
    if CONFIG.corrects_delta:  # With the exact delta, a row of dS would add up to zero.
        error = tl.full([ROWS], 0, tl.float32)
        for first in tl.range(0, stop, STEP, num_stages=1):
            mask = tl.load(row_mask + first)
            grad_logits, _ = _grad_logits(held, delta, k, v, bias, sizes, scale, first, mask, CONFIG)
            error += tl.sum(grad_logits, 1)
        delta += error
    tl.store(deltas + place.number * padded(queries) + tokens, delta)

    total = tl.full([ROWS, CONFIG.width], 0, tl.float32)
    next_mask = tl.load(row_mask)  # A step ahead, as in `attend.py`.
    for first in range(0, stop, STEP):
        mask, next_mask = next_mask, tl.load(row_mask + tl.minimum(first + STEP, padded(keys) - STEP))
        grad_logits, key_tile = _grad_logits(held, delta, k, v, bias, sizes, scale, first, mask, CONFIG)
        total = add_product(total, grad_logits, key_tile, CONFIG)
    store_tokens(grad_q, place, first_query, exists, total * scale, CONFIG)
