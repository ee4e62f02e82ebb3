"""Moves and rotates the pairs (a, b) of a tile whose rows are heads. `CONFIG` is a `launch.Config`.

rotation: (a cos_a - b sin_a,  b cos_b + a sin_b)
adjoint:  (a cos_a + b sin_b,  b cos_b - a sin_a)
"""

import triton
import triton.language as tl


@triton.jit
def head_offsets(
    strides: tl.tuple, batch: tl.tensor, position: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    return (
        batch * _aligned(strides.batch, CONFIG.alignment)
        + position * _aligned(strides.token, CONFIG.alignment)
        + head * _aligned(strides.head, CONFIG.alignment)
    )


@triton.jit
def _aligned(stride: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The same stride. Triton itself notices only multiples of 16, and would move other rows an element at a time."""
    tl.static_assert(16 % ALIGNMENT == 0, "an alignment is a power of two, and at most 16")
    if ALIGNMENT < 16:
        stride = stride // ALIGNMENT * ALIGNMENT
    return stride


@triton.jit
def _half_row(CONFIG: tl.constexpr) -> tl.tensor:
    pairs = tl.arange(0, CONFIG.block_pairs).to(tl.int64)
    if CONFIG.pairs % 8 != 0:
        # The second half is less aligned than the first. Moved equally wide, a and b stay in the same thread.
        RUN: tl.constexpr = CONFIG.pairs & -CONFIG.pairs
        # Without the second hint, Triton would take every run to be as aligned as the first.
        pairs = tl.multiple_of(tl.max_contiguous(pairs, RUN), RUN)
    return pairs[None, :]


@triton.jit
def load_pairs(
    rows: tl.tensor, stride: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    BLOCK: tl.constexpr = CONFIG.block_pairs
    tl.static_assert(CONFIG.pairs <= BLOCK, "one block holds all the pairs of a head")
    if CONFIG.interleaved:
        features = tl.arange(0, 2 * BLOCK).to(tl.int64)[None, :]
        both = tl.load(rows + features * stride, live & (features < 2 * CONFIG.pairs), 0.0)
        a, b = tl.split(tl.reshape(both, (rows.shape[0], BLOCK, 2)))
    else:
        pairs = _half_row(CONFIG)
        a = tl.load(rows + pairs * stride, live & (pairs < CONFIG.pairs), 0.0)
        b = tl.load(rows + (CONFIG.pairs + pairs) * stride, live & (pairs < CONFIG.pairs), 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def store_pairs(
    rows: tl.tensor, stride: tl.tensor, a: tl.tensor, b: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = CONFIG.block_pairs
    a, b = a.to(rows.dtype.element_ty), b.to(rows.dtype.element_ty)
    if CONFIG.interleaved:
        features = tl.arange(0, 2 * BLOCK).to(tl.int64)[None, :]
        tl.store(rows + features * stride, tl.interleave(a, b), live & (features < 2 * CONFIG.pairs))
    else:
        pairs = _half_row(CONFIG)
        tl.store(rows + pairs * stride, a, live & (pairs < CONFIG.pairs))
        tl.store(rows + (CONFIG.pairs + pairs) * stride, b, live & (pairs < CONFIG.pairs))


@triton.jit
def load_rest(rows: tl.tensor, stride: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The features beyond the rotated ones, in their own dtype."""
    tl.static_assert(CONFIG.head_size <= 2 * CONFIG.pairs + CONFIG.block_rest, "one block holds the rest of a head")
    rest = 2 * CONFIG.pairs + tl.arange(0, CONFIG.block_rest).to(tl.int64)[None, :]
    return tl.load(rows + rest * stride, live & (rest < CONFIG.head_size), 0.0)


@triton.jit
def store_rest(rows: tl.tensor, stride: tl.tensor, values: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr) -> None:
    rest = 2 * CONFIG.pairs + tl.arange(0, CONFIG.block_rest).to(tl.int64)[None, :]
    tl.store(rows + rest * stride, values.to(rows.dtype.element_ty), live & (rest < CONFIG.head_size))


@triton.jit
def load_table(
    table: tl.tensor, strides: tl.tuple, batch: tl.tensor, position: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines or sines of a and of b."""
    rows = table + batch * _aligned(strides.batch, CONFIG.table_alignment)
    rows += position * _aligned(strides.token, CONFIG.table_alignment)
    if CONFIG.per_pair:
        pairs = tl.arange(0, CONFIG.block_pairs).to(tl.int64)
        if CONFIG.interleaved and CONFIG.block_pairs > 4:
            # A thread's 16 bytes of input hold four pairs. A wider load here would have to be passed between threads.
            pairs = tl.multiple_of(tl.max_contiguous(pairs, 4), 4)
        of_a = tl.load(rows + pairs[None, :] * strides.feature, live & (pairs[None, :] < CONFIG.pairs), 0.0).to(
            tl.float32
        )
        of_b = of_a
    else:
        of_a, of_b = load_pairs(rows, strides.feature, live, CONFIG)
    return of_a, of_b


@triton.jit
def _product(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    product = x * factor
    if CONFIG.round_products:
        product = product.to(DTYPE).to(tl.float32)
    return product


@triton.jit
def turn(
    a: tl.tensor, b: tl.tensor, cos: tl.tuple, sin: tl.tuple, DTYPE: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cos_a, cos_b = cos
    sin_a, sin_b = sin
    if CONFIG.adjoint:
        new_a = _product(a, cos_a, DTYPE, CONFIG) + _product(b, sin_b, DTYPE, CONFIG)
        new_b = _product(b, cos_b, DTYPE, CONFIG) - _product(a, sin_a, DTYPE, CONFIG)
    else:
        new_a = _product(a, cos_a, DTYPE, CONFIG) - _product(b, sin_a, DTYPE, CONFIG)
        new_b = _product(b, cos_b, DTYPE, CONFIG) + _product(a, sin_b, DTYPE, CONFIG)
    return new_a, new_b
