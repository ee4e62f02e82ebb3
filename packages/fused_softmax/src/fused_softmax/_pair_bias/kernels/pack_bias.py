"""Copies the pair bias into contiguous, padded rows, which every row of the attention then reads in whole vectors."""

import triton
import triton.language as tl

from .tiles import padded

BLOCK = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["bias", "batch_stride", "head_stride", "outer_stride", "inner_stride", "heads", "outer", "inner"]
)
def pack_bias_kernel(
    bias: tl.tensor,
    packed: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    heads: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
) -> None:
    """`[B, H, outer, inner]`. Heads vary fastest, since in a model's own layout they share their sectors."""
    down, across = padded(outer) // BLOCK, padded(inner) // BLOCK
    head, tile = (tl.program_id(0) % heads).to(tl.int64), (tl.program_id(0) // heads).to(tl.int64)
    batch = tile // across // down
    rows = (tile // across % down * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tile % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    source = bias + batch * batch_stride + head * head_stride + rows * outer_stride + columns * inner_stride
    values = tl.load(source, (rows < outer) & (columns < inner), 0.0)
    target = packed + ((batch * heads + head) * padded(outer) + rows) * padded(inner) + columns
    tl.store(target, values.to(packed.dtype.element_ty))
