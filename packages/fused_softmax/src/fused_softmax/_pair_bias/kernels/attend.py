"""The forward pass. One program holds a tile of queries of one head of one row, and streams the keys past it."""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    LEAST_LOGIT,
    LOG2_E,
    UNSPECIALIZED,
    View,
    add_product,
    find_tile,
    form_logits,
    load_bias,
    load_tokens,
    padded,
    products,
    store_statistics,
    store_tokens,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attend_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    statistics: tl.tensor,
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
    total = tl.full([ROWS, CONFIG.width], 0, tl.float32)
    row_max, row_sum = tl.full([ROWS], LEAST_LOGIT, tl.float32), tl.full([ROWS], 0, tl.float32)

    # The mask decides which values are read. Fetched a step ahead, it leaves Triton's whole pipeline to the tiles.
    row_mask = masks + place.batch_row * padded(keys) + tl.arange(0, STEP)
    next_mask = tl.load(row_mask)
    for first in range(0, tl.where(first_query < queries, stop, 0), STEP):
        mask, next_mask = next_mask, tl.load(row_mask + tl.minimum(first + STEP, padded(keys) - STEP))
        key_tile = load_tokens(k, place, first, first + tl.arange(0, STEP) < keys, CONFIG)
        values = load_tokens(v, place, first, mask != HIDDEN, CONFIG)
        pairs = load_bias(bias, place, heads, (first_query, queries), (first, keys), ROWS, STEP)
        logits = form_logits(products(query_tile, key_tile, CONFIG), scale, pairs, mask[None, :], CONFIG)
        logits = tl.where(mask[None, :] != HIDDEN, logits, HIDDEN)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        weights, rescale = tl.exp2((logits - new_max[:, None]) * LOG2_E), tl.exp2((row_max - new_max) * LOG2_E)
        total = add_product(total * rescale[:, None], weights, values, CONFIG)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

    store_tokens(out, place, first_query, exists, total / row_sum[:, None], CONFIG)
    store_statistics(statistics, place, queries, tokens, stop, row_max, row_sum)
