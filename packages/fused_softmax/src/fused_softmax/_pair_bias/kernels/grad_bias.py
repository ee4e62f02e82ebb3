"""The pair bias's gradient is dS summed over the rows. One program holds a tile of it, and walks its split of them.

That recomputes dS, but needs no atomics, so the bits repeat.
"""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    UNSPECIALIZED,
    View,
    form_logits,
    load_bias,
    load_statistics,
    load_tokens,
    padded,
    place_of,
    products,
    recompute_weights,
)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "sums", "splits"])
def grad_bias_kernel(
    q: View,
    k: View,
    v: View,
    grad_out: View,
    sums: tl.tensor,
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
    splits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`sums` is float32 `[B, splits, H, Q, K]`."""
    ROWS: tl.constexpr = CONFIG.block_queries
    COLUMNS: tl.constexpr = CONFIG.block_keys
    down, across = tl.cdiv(queries, ROWS), tl.cdiv(keys, COLUMNS)
    first_query, first_key = tl.program_id(0) // across % down * ROWS, tl.program_id(0) % across * COLUMNS
    matrix = tl.program_id(0) // across // down
    batch, split, head = matrix // heads // splits, matrix // heads % splits, matrix % heads
    tokens, columns = first_query + tl.arange(0, ROWS), first_key + tl.arange(0, COLUMNS)
    place = place_of(batch, split, head, rows, heads)
    pairs = load_bias(bias, place, heads, (first_query, queries), (first_key, keys), ROWS, COLUMNS)

    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for row in range(split, rows, splits):
        here = place_of(batch, row, head, rows, heads)
        query_tile = load_tokens(q, here, first_query, tokens < queries, CONFIG)
        grads = load_tokens(grad_out, here, first_query, tokens < queries, CONFIG)
        key_tile = load_tokens(k, here, first_key, columns < keys, CONFIG)
        values = load_tokens(v, here, first_key, columns < keys, CONFIG)
        row_max, log_sum = load_statistics(statistics, here, queries, tokens)
        delta = tl.load(deltas + here.number * padded(queries) + tokens)
        mask = tl.load(masks + here.batch_row * padded(keys) + columns)[None, :]
        logits = form_logits(products(query_tile, key_tile, CONFIG), scale, pairs, mask, CONFIG)
        weights = recompute_weights(logits, row_max[:, None], log_sum[:, None])
        total += tl.where(mask != HIDDEN, weights * (products(grads, values, CONFIG) - delta[:, None]), 0.0)
    pointers = sums + (matrix.to(tl.int64) * queries + tokens[:, None]) * keys + columns[None, :]
    tl.store(pointers, total, (tokens < queries)[:, None] & (columns < keys)[None, :])
