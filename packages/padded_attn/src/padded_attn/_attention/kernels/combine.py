"""Joins the results of several splits of the keys, weighting each by its share of the softmax.

One program owns one query of one head. The parts are `[B, splits, rows, ...]` and the results `[B, rows, ...]`.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, NO_LOGIT


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_kernel(
    part_out: tl.tensor,
    part_peaks: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split, features = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    parts = (row // rows * splits + split) * rows + row % rows
    peaks = tl.load(part_peaks + parts, split < splits, NO_LOGIT)
    values = tl.load(part_out + parts[:, None] * SIZE + features, (split < splits)[:, None] & (features < SIZE), 0.0)
    peak = tl.max(peaks)
    weights = tl.load(part_weights + parts, split < splits, 0.0) * tl.exp2(peaks - peak)
    total = tl.sum(weights)
    result = tl.sum(values * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * SIZE + features, result, features < SIZE)
    tl.store(lse + row, (peak + tl.log2(total)) * (1 / LOG2_E))
