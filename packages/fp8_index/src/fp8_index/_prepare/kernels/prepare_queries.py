"""Rotates and quantises queries, and folds their scales into the heads' weights.

One program owns CONFIG.block_rows heads of one token, which share its angles.
"""

import triton
import triton.language as tl

from ..._cache.kernels.e4m3 import store_e4m3
from ..._cache.kernels.quantize import quantize_rows
from .features import transform


@triton.jit(do_not_specialize=["ue8m0"])
def prepare_queries_kernel(
    q: tl.tensor,
    strides: tl.tuple,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    values: tl.tensor,
    q_s: tl.tensor,
    heads: tl.tensor,
    ue8m0: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The outputs are contiguous."""
    tl.static_assert(CONFIG.size <= CONFIG.block_size, "a block must hold a whole query, to find its scale")
    stride_token, stride_head, stride_feature = strides
    blocks = tl.cdiv(heads, CONFIG.block_rows)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * CONFIG.block_rows + tl.arange(0, CONFIG.block_rows)).to(tl.int64)
    feature = tl.arange(0, CONFIG.block_size).to(tl.int64)[None, :]
    live = (head < heads)[:, None] & (feature < CONFIG.size)
    x = tl.load(q + token * stride_token + head[:, None] * stride_head + feature * stride_feature, live, 0.0)
    weight = tl.load(weights + token * weight_strides[0] + head * weight_strides[1], head < heads).to(tl.float32)
    # Given one row of angles, Triton would lay the whole tile out to suit that, with each query spread over all warps.
    tokens = tl.broadcast_to(token, (CONFIG.block_rows, 1))
    scaled, scale = quantize_rows(transform(x.to(tl.float32), cos, sin, tokens, True, CONFIG), ue8m0)
    row = token * heads + head
    store_e4m3(values + row[:, None] * CONFIG.size + feature, scaled, live)
    tl.store(q_s + row, weight * scale, head < heads)
