"""dk = scale dS' q and dv = P' grad_out. One program holds a tile of keys of one head of one row.

Keys lie on the tiles' rows, so the bias comes transposed, and whatever a hidden key gathers is dropped at the end.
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
def grad_kv_kernel(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    grad_k: View,
    grad_v: View,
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
    ROWS: tl.constexpr = CONFIG.block_keys
    STEP: tl.constexpr = CONFIG.block_queries
    place, first_key = find_tile(rows, heads, keys, ROWS)
    columns = first_key + tl.arange(0, ROWS)
    mask, stop = tl.load(masks + place.batch_row * padded(keys) + columns), tl.load(stops + place.batch_row)
    key_tile = load_tokens(k, place, first_key, columns < keys, CONFIG)
    values = load_tokens(v, place, first_key, columns < keys, CONFIG)

    of_keys, of_values = tl.full([ROWS, CONFIG.width], 0, tl.float32), tl.full([ROWS, CONFIG.width], 0, tl.float32)
    for first in range(0, tl.where(first_key < stop, queries, 0), STEP):
        tokens = first + tl.arange(0, STEP)
        query_tile = load_tokens(q, place, first, tokens < queries, CONFIG)
        grads = load_tokens(grad_out, place, first, tokens < queries, CONFIG)
        row_max, log_sum = load_statistics(statistics, place, queries, tokens)
        delta = tl.load(deltas + place.number * padded(queries) + tokens)
        pairs = load_bias(bias, place, heads, (first_key, keys), (first, queries), ROWS, STEP)
        logits = form_logits(products(key_tile, query_tile, CONFIG), scale, pairs, mask[:, None], CONFIG)
        weights = recompute_weights(logits, row_max[None, :], log_sum[None, :])
        of_values = add_product(of_values, weights, grads, CONFIG)
        of_keys = add_product(of_keys, weights * (products(values, grads, CONFIG) - delta[None, :]), query_tile, CONFIG)

    real = mask[:, None] != HIDDEN
    store_tokens(grad_k, place, first_key, columns < keys, tl.where(real, of_keys * scale, 0.0), CONFIG)
    store_tokens(grad_v, place, first_key, columns < keys, tl.where(real, of_values, 0.0), CONFIG)
