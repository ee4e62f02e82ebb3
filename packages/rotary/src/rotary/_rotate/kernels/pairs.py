"""Moves and rotates the pairs (a, b) of a tile whose rows are heads. `SPEC` is a `_launch.Spec`.

rotation: (a cos_a - b sin_a,  b cos_b + a sin_b)
adjoint:  (a cos_a + b sin_b,  b cos_b - a sin_a)
"""

import triton
import triton.language as tl


@triton.jit
def head_offsets(
    strides: tl.tuple, batch: tl.tensor, position: tl.tensor, head: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    return (
        batch * _aligned(strides[0], SPEC.alignment)
        + position * _aligned(strides[1], SPEC.alignment)
        + head * _aligned(strides[2], SPEC.alignment)
    )


@triton.jit
def _aligned(stride: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The same stride. Triton itself notices only multiples of 16, and would move other rows an element at a time."""
    if ALIGNMENT < 16:
        stride = stride // ALIGNMENT * ALIGNMENT
    return stride


@triton.jit
def _half_row(SPEC: tl.constexpr) -> tl.tensor:
    pairs = tl.arange(0, SPEC.block_pairs).to(tl.int64)
    if SPEC.pairs % 8 != 0:
        # The second half is less aligned than the first. Moved equally wide, a and b stay in the same thread.
        RUN: tl.constexpr = SPEC.pairs & -SPEC.pairs
        # Without the second hint, Triton would take every run to be as aligned as the first.
        pairs = tl.multiple_of(tl.max_contiguous(pairs, RUN), RUN)
    return pairs[None, :]


@triton.jit
def load_pairs(rows: tl.tensor, stride: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCK: tl.constexpr = SPEC.block_pairs
    if SPEC.interleaved:
        features = tl.arange(0, 2 * BLOCK).to(tl.int64)[None, :]
        both = tl.load(rows + features * stride, live & (features < 2 * SPEC.pairs), 0.0)
        a, b = tl.split(tl.reshape(both, (rows.shape[0], BLOCK, 2)))
    else:
        pairs = _half_row(SPEC)
        a = tl.load(rows + pairs * stride, live & (pairs < SPEC.pairs), 0.0)
        b = tl.load(rows + (SPEC.pairs + pairs) * stride, live & (pairs < SPEC.pairs), 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def store_pairs(
    rows: tl.tensor, stride: tl.tensor, a: tl.tensor, b: tl.tensor, live: tl.tensor, SPEC: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = SPEC.block_pairs
    a, b = a.to(rows.dtype.element_ty), b.to(rows.dtype.element_ty)
    if SPEC.interleaved:
        features = tl.arange(0, 2 * BLOCK).to(tl.int64)[None, :]
        tl.store(rows + features * stride, tl.interleave(a, b), live & (features < 2 * SPEC.pairs))
    else:
        pairs = _half_row(SPEC)
        tl.store(rows + pairs * stride, a, live & (pairs < SPEC.pairs))
        tl.store(rows + (SPEC.pairs + pairs) * stride, b, live & (pairs < SPEC.pairs))


@triton.jit
def load_rest(rows: tl.tensor, stride: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The features beyond the rotated ones, in their own dtype."""
    rest = 2 * SPEC.pairs + tl.arange(0, SPEC.block_rest).to(tl.int64)[None, :]
    return tl.load(rows + rest * stride, live & (rest < SPEC.head_size), 0.0)


@triton.jit
def store_rest(rows: tl.tensor, stride: tl.tensor, values: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> None:
    rest = 2 * SPEC.pairs + tl.arange(0, SPEC.block_rest).to(tl.int64)[None, :]
    tl.store(rows + rest * stride, values.to(rows.dtype.element_ty), live & (rest < SPEC.head_size))


@triton.jit
def load_table(
    table: tl.tensor, strides: tl.tuple, batch: tl.tensor, position: tl.tensor, live: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines or sines of a and of b."""
    rows = table + batch * _aligned(strides[0], SPEC.table_alignment)
    rows += position * _aligned(strides[1], SPEC.table_alignment)
    if SPEC.per_pair:
        pairs = tl.arange(0, SPEC.block_pairs).to(tl.int64)
        if SPEC.interleaved and SPEC.block_pairs > 4:
            # A thread's 16 bytes of input hold four pairs. A wider load here would have to be passed between threads.
            pairs = tl.multiple_of(tl.max_contiguous(pairs, 4), 4)
        of_a = tl.load(rows + pairs[None, :] * strides[2], live & (pairs[None, :] < SPEC.pairs), 0.0).to(tl.float32)
        of_b = of_a
    else:
        of_a, of_b = load_pairs(rows, strides[2], live, SPEC)
    return of_a, of_b


@triton.jit
def _product(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    product = x * factor
    if SPEC.round_products:
        product = product.to(DTYPE).to(tl.float32)
    return product


@triton.jit
def turn(
    a: tl.tensor, b: tl.tensor, cos: tl.tuple, sin: tl.tuple, DTYPE: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if SPEC.adjoint:
        new_a = _product(a, cos[0], DTYPE, SPEC) + _product(b, sin[1], DTYPE, SPEC)
        new_b = _product(b, cos[1], DTYPE, SPEC) - _product(a, sin[0], DTYPE, SPEC)
    else:
        new_a = _product(a, cos[0], DTYPE, SPEC) - _product(b, sin[0], DTYPE, SPEC)
        new_b = _product(b, cos[1], DTYPE, SPEC) + _product(a, sin[1], DTYPE, SPEC)
    return new_a, new_b
