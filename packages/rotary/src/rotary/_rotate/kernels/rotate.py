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
    strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    table_strides: tl.tuple,
    rows: tl.tuple,
    cache_rows: tl.tensor,
    eps: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    batch, position, head, live = rows
    source += head_offsets(strides[0:3], batch, position, head, SPEC)
    target += head_offsets(strides[4:7], batch, position, head, SPEC)
    a, b = load_pairs(source, strides[3], live, SPEC)
    if SPEC.has_rest:
        rest = load_rest(source, strides[3], live, SPEC)

    # Find each token's angles.
    known = live
    if positions is not None:
        position = tl.load(positions + batch * table_strides[6] + position * table_strides[7], live, -1).to(tl.int64)
        known = (position >= 0) & (position < cache_rows)
        sin += SPEC.pairs * tl.cast(table_strides[5], tl.int64)
    cosines = load_table(cos, table_strides[0:3], batch, position, known, SPEC)
    sines = load_table(sin, table_strides[3:6], batch, position, known, SPEC)

    # Normalise.
    if weight is not None:
        weights = weight + tl.zeros_like(head)
        weight_a, weight_b = load_pairs(weights, strides[8], live, SPEC)
        _finish_issuing_loads(cache_rows)
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        if SPEC.has_rest:
            rest = rest.to(tl.float32)
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares * (1.0 / SPEC.head_size) + tl.cast(eps, tl.float32))
        a, b = a * scale * weight_a, b * scale * weight_b
        if SPEC.has_rest:
            rest = rest * scale * load_rest(weights, strides[8], live, SPEC).to(tl.float32)

    new_a, new_b = turn(a, b, cosines, sines, source.dtype.element_ty, SPEC)
    if positions is not None:
        new_a, new_b = tl.where(known, new_a, a), tl.where(known, new_b, b)

    # In a small tile several warps hold the same pair, and in place none may store it before all have loaded it.
    tl.debug_barrier()
    store_pairs(target, strides[7], new_a, new_b, live, SPEC)
    if SPEC.has_rest:
        store_rest(target, strides[7], rest, live, SPEC)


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
    k_strides: tl.tuple,
    table_strides: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    cache_rows: tl.tensor,
    eps: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`q_strides` are the input's, the output's and the weight's; `table_strides` those of cos, sin and positions.

    They are flat because Triton 3.6 loses a nested tuple's strides of 1 inside a branch. With `positions`, both tables
    are the cache.
    """
    HEAD_BLOCKS: tl.constexpr = (SPEC.q_heads + SPEC.k_heads) // SPEC.block_heads
    first_head = tl.program_id(0) % HEAD_BLOCKS * SPEC.block_heads
    first_token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * SPEC.block_tokens
    row = tl.arange(0, SPEC.block_tokens * SPEC.block_heads)[:, None]
    token = first_token + row // SPEC.block_heads
    head = (first_head + row % SPEC.block_heads).to(tl.int64)
    batch = token // length
    position, live = token - batch * length, token < tokens
    if first_head < SPEC.q_heads:
        rows = (batch, position, head, live)
        _rotate_heads(q, q_out, q_weight, q_strides, cos, sin, positions, table_strides, rows, cache_rows, eps, SPEC)
    else:
        rows = (batch, position, head - SPEC.q_heads, live)
        _rotate_heads(k, k_out, k_weight, k_strides, cos, sin, positions, table_strides, rows, cache_rows, eps, SPEC)
