"""Joins a row's mask and mask bias into one padded float32 row, in which a hidden key is HIDDEN.

The row's largest mask bias is subtracted, which changes no weight, and keeps a large one from rounding the logits.
Without a mask bias a real key is inf, so that the minimum of the mask and a logit hides.
"""

import triton
import triton.language as tl

from ..inputs import HIDING_MASK_BIAS
from .tiles import HIDDEN, padded

_BLOCK = tl.constexpr(512)
_HIDING = tl.constexpr(HIDING_MASK_BIAS)


@triton.jit
def _load_joined(
    mask: tl.tensor | None,
    mask_bias: tl.tensor | None,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    batch, row = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    real, values, columns = columns < keys, tl.full([_BLOCK], 0, tl.float32), columns.to(tl.int64)
    if mask is not None:
        real &= tl.load(mask + batch * strides[0] + row * strides[1] + columns * strides[2], real, 0) != 0
    if mask_bias is not None:
        values = tl.load(mask_bias + batch * strides[3] + row * strides[4] + columns * strides[5], real, 0).to(
            tl.float32
        )
    return tl.where(real & ~(values <= _HIDING), values, HIDDEN)


@triton.jit(do_not_specialize=[0, 1, *range(4, 12)])
def pack_mask_kernel(
    mask: tl.tensor | None,
    mask_bias: tl.tensor | None,
    packed: tl.tensor,
    stops: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_row_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    bias_batch_stride: tl.tensor,
    bias_row_stride: tl.tensor,
    bias_key_stride: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
) -> None:
    """A row's stop is one past its last key that is not hidden, and so 0 if there is none."""
    strides = (mask_batch_stride, mask_row_stride, mask_key_stride, bias_batch_stride, bias_row_stride, bias_key_stride)
    largest, stop = tl.full([], _HIDING, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, keys, _BLOCK):
        columns = first + tl.arange(0, _BLOCK)
        values = _load_joined(mask, mask_bias, strides, rows, columns, keys)
        largest = tl.maximum(largest, tl.max(values, 0))
        stop = tl.maximum(stop, tl.max(tl.where(values != HIDDEN, columns + 1, 0), 0))
    tl.store(stops + tl.program_id(0), stop)
    for first in range(0, padded(keys), _BLOCK):
        columns = first + tl.arange(0, _BLOCK)
        values = _load_joined(mask, mask_bias, strides, rows, columns, keys)
        values = tl.where(values == HIDDEN, HIDDEN, float("inf") if mask_bias is None else values - largest)
        tl.store(packed + tl.program_id(0).to(tl.int64) * padded(keys) + columns, values, columns < padded(keys))
