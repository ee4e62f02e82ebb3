"""Joins the splits of the forward pass. One program owns one query of one head."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.splits import Partials, combine_splits


@triton.jit(do_not_specialize=["splits"])
def combine_kernel(
    partials: Partials,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    await_earlier_kernels()
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    result, row_lse = combine_splits(partials, row * splits, splits, features, WIDTH, BLOCK_SPLITS, CARRIES=False)
    tl.store(out + row * SIZE + features, result, features < SIZE)
    tl.store(lse + row, row_lse * (1 / LOG2_E))
