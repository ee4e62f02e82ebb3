"""Joins the results of several splits of the keys, weighting each by its share of the softmax.

One program owns one query of one head. The parts are `[B, splits, rows, ...]` and the results `[B, rows, ...]`.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_kernel(
    part_out: tl.tensor,
    part_lse: tl.tensor,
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
    log_weights = tl.load(part_lse + parts, split < splits, float("-inf"))
    values = tl.load(part_out + parts[:, None] * SIZE + features, (split < splits)[:, None] & (features < SIZE), 0.0)
    peak = tl.max(log_weights)
    weights = tl.exp(log_weights - tl.where(peak == float("-inf"), 0.0, peak))
    total = tl.sum(weights)
    result = tl.sum(values * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * SIZE + features, result, features < SIZE)
    tl.store(lse + row, peak + tl.log(total))
