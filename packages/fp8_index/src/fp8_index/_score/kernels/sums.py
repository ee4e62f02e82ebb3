"""Sums whose order is spelt out."""

import triton
import triton.language as tl


@triton.jit
def _slices(terms: tl.tensor) -> tl.tuple:
    """A tensor of three axes, taken apart along the last."""
    ROWS: tl.constexpr = terms.shape[0]
    COLUMNS: tl.constexpr = terms.shape[1]
    COUNT: tl.constexpr = terms.shape[2]
    if COUNT == 2:
        slices = tl.split(terms)
    else:
        first, second = tl.split(tl.permute(tl.reshape(terms, (ROWS, COLUMNS, 2, COUNT // 2)), (0, 1, 3, 2)))
        slices = _slices(first) + _slices(second)
    return slices


@triton.jit
def sum_in_order(products: tl.tensor) -> tl.tensor:
    """Add up the last of three axes, which must lie within a thread, one term after another.

    Each addition then fuses with its term's multiplication. Triton 3.9's `tl.sum` adds as a tree, where only half do.
    """
    terms = _slices(products)
    total = terms[0]
    for index in tl.static_range(1, products.shape[2]):
        total += terms[index]
    return total
