"""What `topk.py` computes, for a long row that cannot be filtered: k is too large, or there is no scratch memory.

One program owns a row, and reads it again for each step of a bisection.
"""

import triton
import triton.language as tl

from .rows import UNSPECIALIZED, finish_list, scored_length
from .threshold import HIGHEST_RANK, LOWEST_RANK, middle, value_of


@triton.jit
def _load(row: tl.tuple, column: tl.tensor) -> tl.tensor:
    scores, stride, length = row
    return tl.load(scores + column.to(tl.int64) * stride, column < length, float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "stride_winner_row"])
def streamed_topk_kernel(
    scores: tl.tensor,
    stride_row_runs: tl.tensor,
    stride_column: tl.tensor,
    lengths: tl.tensor,
    stride_length: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    unscored: tl.tensor,
    winners: tl.tensor,
    stride_winner_row: tl.tensor,
    stride_slot: tl.tensor,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    length, taken_unread = scored_length((lengths, stride_length, width, unscored), index)
    row = (scores + index * stride_row_runs * RUN, stride_column, length)
    winners += index * stride_winner_row
    lane = tl.arange(0, BLOCK)

    # Find the k-th highest score, and how many exceed it.
    low, high = tl.full((), LOWEST_RANK, tl.int32), tl.full((), HIGHEST_RANK, tl.int32)
    exceed_high = tl.full((), 0, tl.int32)
    while (low < high) & (length > k):
        probe = middle(low, high)
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, length, BLOCK):
            counts += (_load(row, first + lane) >= value_of(probe)).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count >= k, probe, low), tl.where(count >= k, high, probe - 1)
        exceed_high = tl.where(count >= k, exceed_high, count)

    ties_left, listed = k - exceed_high, tl.full((), 0, tl.int32)
    for first in range(0, length, BLOCK):
        score = _load(row, first + lane)
        tied = (score == value_of(low)).to(tl.int32)
        wins = ((score > value_of(low)) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties_left))).to(tl.int32)
        tl.store(winners + (listed + tl.cumsum(wins, 0) - 1).to(tl.int64) * stride_slot, first + lane, wins != 0)
        ties_left -= tl.sum(tied)
        listed += tl.sum(wins)
    finish_list(winners, stride_slot, listed, taken_unread, k, BLOCK)
