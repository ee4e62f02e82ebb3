"""Joins the splits of the forward pass. One program owns some features of one head of one query."""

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
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    row, features = tl.program_id(0), tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    result, logarithm = combine_splits(
        partials, row * splits, splits, features, CONFIG.value_width, BLOCK_SPLITS, False
    )
    tl.store(out + row * CONFIG.value_size + features, result, features < CONFIG.value_size)
    tl.store(lse + row, logarithm * (1 / LOG2_E), tl.program_id(1) == 0)
