"""scale = max(amax(x), 1e-4) / 448 and values = e4m3(x / scale), by rows. One program owns BLOCK_ROWS rows."""

import triton
import triton.language as tl

from .e4m3 import store_e4m3

_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def quantize_rows(x: tl.tensor, ue8m0: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # As integers, magnitudes keep their order and NaN is above them all, so a NaN becomes the scale.
    amax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scale = tl.div_rn(tl.where(amax < 1e-4, 1e-4, amax), 448.0)
    rounded_up = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _EXPONENT).to(tl.float32, bitcast=True)
    scale = tl.where((ue8m0 != 0) & (scale < float("inf")), rounded_up, scale)
    return tl.div_rn(x, scale[:, None]), scale


@triton.jit(do_not_specialize=["rows", "middle_rows", "inner_rows", "ue8m0"])
def quantize_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    middle_rows: tl.tensor,
    inner_rows: tl.tensor,
    ue8m0: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """x is `[any, middle_rows, inner_rows, SIZE]`, and the outputs are contiguous."""
    tl.static_assert(SIZE <= BLOCK_SIZE, "a block must hold a whole row, to find its scale")
    stride_outer, stride_middle, stride_inner, stride_feature = strides
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    feature = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    live = (row < rows)[:, None] & (feature < SIZE)
    index = row.to(rows.dtype)  # Dividing in 64 bits is slow.
    x += (index % inner_rows).to(tl.int64) * stride_inner
    index //= inner_rows
    x += (index // middle_rows).to(tl.int64) * stride_outer + (index % middle_rows).to(tl.int64) * stride_middle
    scaled, scale = quantize_rows(tl.load(x[:, None] + feature * stride_feature, live, 0.0).to(tl.float32), ue8m0)
    store_e4m3(values + row[:, None] * SIZE + feature, scaled, live)
    tl.store(scales + row, scale, row < rows)
