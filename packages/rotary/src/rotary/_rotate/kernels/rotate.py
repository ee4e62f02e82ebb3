"""Rotates q and k, after an RMSNorm of each head if there are weights: x * rsqrt(mean(x^2) + eps) * weight.

One program owns `block_heads` heads of `block_tokens` tokens, of either q or k. It reads a pair before it writes it, so
the output may be the input.
"""

import triton
import triton.language as tl

from .pairs import head_offsets, load_pairs, load_rest, load_table, store_pairs, store_rest, turn


@triton.jit
def _finish_issuing_loads(size: tl.tensor) -> None:
    """Without this, ptxas delays the loads of the tables until the norm is known."""
    # ptxas may lift arithmetic above a barrier, but not above a loop. This one never runs: no size is negative.
    while size < 0:
        tl.debug_barrier()
        size *= 2


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    weight_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    position_strides: tl.tuple,
    rows: tl.tuple,
    cache_rows: tl.tensor,
    eps: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    batch, position, head, live = rows
    source += head_offsets(source_strides, batch, position, head, CONFIG)
    target += head_offsets(target_strides, batch, position, head, CONFIG)
    if CONFIG.front > 0:
        tl.static_assert(weight is None, "the norm does not read the features in front")
        features = tl.arange(0, CONFIG.block_front).to(tl.int64)[None, :]
        in_front, front_target = live & (features < CONFIG.front), target + features * target_strides.feature
        front = tl.load(source + features * source_strides.feature, in_front)
        source += CONFIG.front * tl.cast(source_strides.feature, tl.int64)
        target += CONFIG.front * tl.cast(target_strides.feature, tl.int64)
    a, b = load_pairs(source, source_strides.feature, live, CONFIG)
    if CONFIG.has_rest:
        rest = load_rest(source, source_strides.feature, live, CONFIG)

    # Find each token's angles.
    known = live
    if positions is not None:
        tl.static_assert(CONFIG.per_pair, "a row of the cache has a cosine and a sine for each pair")
        pointers = positions + batch * position_strides.batch + position * position_strides.token
        position = tl.load(pointers, live, -1).to(tl.int64)
        known = (position >= 0) & (position < cache_rows)
        sin += CONFIG.pairs * tl.cast(sin_strides.feature, tl.int64)
    cosines = load_table(cos, cos_strides, batch, position, known, CONFIG)
    sines = load_table(sin, sin_strides, batch, position, known, CONFIG)

    # Normalise.
    if weight is not None:
        tl.static_assert(CONFIG.has_rest or 2 * CONFIG.pairs == CONFIG.head_size, "the norm reads the whole head")
        weights = weight + tl.zeros_like(head)
        weight_a, weight_b = load_pairs(weights, weight_stride, live, CONFIG)
        _finish_issuing_loads(cache_rows)
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        if CONFIG.has_rest:
            rest = rest.to(tl.float32)
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares * (1.0 / CONFIG.head_size) + tl.cast(eps, tl.float32))
        a, b = a * scale * weight_a, b * scale * weight_b
        if CONFIG.has_rest:
            rest = rest * scale * load_rest(weights, weight_stride, live, CONFIG).to(tl.float32)

    new_a, new_b = turn(a, b, cosines, sines, source.dtype.element_ty, CONFIG)
    if positions is not None:
        new_a, new_b = tl.where(known, new_a, a), tl.where(known, new_b, b)

    # In a small tile several warps hold the same pair, and in place none may store it before all have loaded it.
    tl.debug_barrier()
    store_pairs(target, target_strides.feature, new_a, new_b, live, CONFIG)
    if CONFIG.has_rest:
        store_rest(target, target_strides.feature, rest, live, CONFIG)
    if CONFIG.front > 0:
        tl.store(front_target, front, in_front)


@triton.jit(do_not_specialize=["tokens", "length", "cache_rows"])
def rotate_kernel(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_strides: tl.tuple,
    q_out_strides: tl.tuple,
    q_weight_stride: tl.tensor,
    k_strides: tl.tuple,
    k_out_strides: tl.tuple,
    k_weight_stride: tl.tensor,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    position_strides: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    cache_rows: tl.tensor,
    eps: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """With `positions`, both tables are the cache.

    The records of strides are separate because Triton 3.6 loses a nested tuple's strides of 1 inside a branch.
    """
    tl.static_assert(CONFIG.q_heads % CONFIG.block_heads == 0, "no block holds heads of both q and k")
    tl.static_assert(CONFIG.k_heads % CONFIG.block_heads == 0, "heads are not masked")
    HEAD_BLOCKS: tl.constexpr = (CONFIG.q_heads + CONFIG.k_heads) // CONFIG.block_heads
    first_head = tl.program_id(0) % HEAD_BLOCKS * CONFIG.block_heads
    first_token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * CONFIG.block_tokens
    row = tl.arange(0, CONFIG.block_tokens * CONFIG.block_heads)[:, None]
    token = first_token + row // CONFIG.block_heads
    head = (first_head + row % CONFIG.block_heads).to(tl.int64)
    batch = token // length
    position, live = token - batch * length, token < tokens
    if first_head < CONFIG.q_heads:
        rows = (batch, position, head, live)
        _rotate_heads(
            q, q_out, q_weight, q_strides, q_out_strides, q_weight_stride,
            cos, sin, positions, cos_strides, sin_strides, position_strides, rows, cache_rows, eps, CONFIG,
        )  # fmt: skip
    else:
        rows = (batch, position, head - CONFIG.q_heads, live)
        _rotate_heads(
            k, k_out, k_weight, k_strides, k_out_strides, k_weight_stride,
            cos, sin, positions, cos_strides, sin_strides, position_strides, rows, cache_rows, eps, CONFIG,
        )  # fmt: skip
