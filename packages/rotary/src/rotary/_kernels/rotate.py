"""The rotation of each pair of features (a, b), and its adjoint, which is the backward pass.

    rotation: (a cos_a - b sin_a,  b cos_b + a sin_b)
    adjoint:  (a cos_a + b sin_b,  b cos_b - a sin_a)

One program owns BLOCK_HEADS heads of BLOCK_TOKENS tokens, of either q or k. It reads a pair before it writes it, so
the output may be the input.
"""

import triton
import triton.language as tl


@triton.jit
def _product(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    product = x.to(tl.float32) * factor.to(tl.float32)
    if x.dtype == factor.dtype:
        product = product.to(x.dtype).to(tl.float32)
    return product


@triton.jit
def _load_pairs(
    rows: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        features = tl.arange(0, 2 * BLOCK_PAIRS).to(tl.int64)[None, :]
        both = tl.load(rows + features * stride, live & (features < 2 * PAIRS))
        first, second = tl.split(tl.reshape(both, (rows.shape[0], BLOCK_PAIRS, 2)))
    else:
        pairs = tl.arange(0, BLOCK_PAIRS).to(tl.int64)[None, :]
        first = tl.load(rows + pairs * stride, live & (pairs < PAIRS))
        second = tl.load(rows + (PAIRS + pairs) * stride, live & (pairs < PAIRS))
    return first, second


@triton.jit
def _rotate_heads(
    states: tl.tuple,
    tables: tl.tuple,
    batch: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADJOINT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    source, strides, target, target_strides = states[0], states[1:5], states[5], states[6:]
    cos, cos_strides, sin, sin_strides = tables[0], tables[1:4], tables[4], tables[5:]
    source += batch * strides[0] + position * strides[1] + head * strides[2]
    target += batch * target_strides[0] + position * target_strides[1] + head * target_strides[2]
    cos += batch * cos_strides[0] + position * cos_strides[1]
    sin += batch * sin_strides[0] + position * sin_strides[1]
    pairs = tl.arange(0, BLOCK_PAIRS).to(tl.int64)[None, :]
    live_pairs = live & (pairs < PAIRS)

    a, b = _load_pairs(source, strides[3], live, PAIRS, BLOCK_PAIRS, INTERLEAVED)
    if INTERLEAVED:
        cos_a = tl.load(cos + pairs * cos_strides[2], live_pairs)
        sin_a = tl.load(sin + pairs * sin_strides[2], live_pairs)
        cos_b, sin_b = cos_a, sin_a
    else:
        cos_a, cos_b = _load_pairs(cos, cos_strides[2], live, PAIRS, BLOCK_PAIRS, False)
        sin_a, sin_b = _load_pairs(sin, sin_strides[2], live, PAIRS, BLOCK_PAIRS, False)
    if 2 * PAIRS < HEAD_SIZE:
        rest = 2 * PAIRS + tl.arange(0, BLOCK_REST).to(tl.int64)[None, :]
        live_rest = live & (rest < HEAD_SIZE)
        tl.store(target + rest * target_strides[3], tl.load(source + rest * strides[3], live_rest), live_rest)

    if ADJOINT:
        new_a = (_product(a, cos_a) + _product(b, sin_b)).to(a.dtype)
        new_b = (_product(b, cos_b) - _product(a, sin_a)).to(a.dtype)
    else:
        new_a = (_product(a, cos_a) - _product(b, sin_a)).to(a.dtype)
        new_b = (_product(b, cos_b) + _product(a, sin_b)).to(a.dtype)

    # In a small tile several warps hold the same pair, and in place none may store it before all have loaded it.
    tl.debug_barrier()
    if INTERLEAVED:
        features = tl.arange(0, 2 * BLOCK_PAIRS).to(tl.int64)[None, :]
        tl.store(target + features * target_strides[3], tl.interleave(new_a, new_b), live & (features < 2 * PAIRS))
    else:
        tl.store(target + pairs * target_strides[3], new_a, live_pairs)
        tl.store(target + (PAIRS + pairs) * target_strides[3], new_b, live_pairs)


@triton.jit(do_not_specialize=["tokens", "length"])
def rotate_kernel(
    q: tl.tuple,
    k: tl.tuple,
    tables: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADJOINT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """`q` and `k` are (source, *strides, target, *strides) and `tables` is (cos, *strides, sin, *strides).

    They are flat because Triton 3.6 loses a nested tuple's strides of 1 inside a branch.
    """
    HEAD_BLOCKS: tl.constexpr = (Q_HEADS + K_HEADS) // BLOCK_HEADS
    first_head = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS
    first_token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * BLOCK_TOKENS
    rows = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)[:, None]
    token = first_token + rows // BLOCK_HEADS
    head = (first_head + rows % BLOCK_HEADS).to(tl.int64)
    batch, position, live = token // length, token % length, token < tokens
    if first_head < Q_HEADS:
        _rotate_heads(
            q, tables, batch, position, head, live, HEAD_SIZE, PAIRS, INTERLEAVED, ADJOINT, BLOCK_PAIRS, BLOCK_REST
        )
    else:
        _rotate_heads(
            k,
            tables,
            batch,
            position,
            head - Q_HEADS,
            live,
            HEAD_SIZE,
            PAIRS,
            INTERLEAVED,
            ADJOINT,
            BLOCK_PAIRS,
            BLOCK_REST,
        )
