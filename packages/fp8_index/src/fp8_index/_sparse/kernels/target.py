"""The attention's weights, summed over the heads. One program owns a tile of one query's keys.

Nothing is multiplied by values, so this is a plain matmul that steps through the features.
"""

import triton
import triton.language as tl

from .operands import (
    UNSPECIALIZED,
    Table,
    View,
    in_pool,
    load_features,
    load_indices,
    load_latents,
    load_rotary,
    locate_heads,
    locate_keys,
    to_shift,
)

_FEATURES = tl.constexpr(64)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def target_kernel(
    q: View,
    pool: View,
    indices: Table,
    lse: tl.tensor,
    target: tl.tensor,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A float pool has no rest."""
    FP8: tl.constexpr = pool.pointer.dtype.element_ty == tl.uint8
    tiles = tl.cdiv(picks, CONFIG.block_keys)
    query = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * CONFIG.block_keys + tl.arange(0, CONFIG.block_keys)
    slots = load_indices(indices, query, columns, picks)
    rows, live = locate_keys(pool, slots, CONFIG.page_size), in_pool(slots, pool_rows)
    total = tl.full([CONFIG.block_keys], 0, tl.float32)
    for first_head in range(0, CONFIG.heads, CONFIG.block_heads):
        heads = first_head + tl.arange(0, CONFIG.block_heads)
        own, exists = locate_heads(q, query, heads), heads < CONFIG.heads
        scores = tl.full([CONFIG.block_keys, CONFIG.block_heads], 0, tl.float32)
        for first in range(0, CONFIG.value_size, _FEATURES):
            queries = load_features(q, own, exists, first, CONFIG.value_size, _FEATURES)
            if FP8:
                keys = load_latents(pool, rows, live, first, _FEATURES, CONFIG).to(queries.dtype)
            else:
                keys = load_features(pool, rows, live, first, CONFIG.value_size, _FEATURES)
            scores = tl.dot(keys, queries.T, scores)
        if FP8:
            rest = load_features(
                q, own, exists, CONFIG.value_size, CONFIG.value_size + CONFIG.rest_size, CONFIG.rest_width
            )
            scores = tl.dot(load_rotary(pool, rows, live, CONFIG).to(rest.dtype), rest.T, scores)
        shift = tl.load(lse + query * CONFIG.heads + heads, exists, float("-inf")).to(tl.float32)
        total += tl.sum(tl.exp(scores * scale - to_shift(shift)[None, :]), 1)
    tl.store(target + query * picks + columns, tl.where(live, total, 0.0), columns < picks)
