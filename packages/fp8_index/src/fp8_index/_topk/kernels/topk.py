"""The columns of each row's k highest scores, in ascending order, then -1.

One program owns a row. It reads it once, into registers, finds its threshold there, and lists the columns at or above
it. A tie goes to the lower column.
"""

import triton
import triton.language as tl

from .bitsets import count_bits, keep_first, pack, store_columns
from .rows import UNSPECIALIZED, finish_list, scored_length
from .threshold import LOWEST_RANK, find_threshold, mean_and_deviation, value_of

_SAMPLES = tl.constexpr(256)


@triton.jit
def _select(
    scores: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    guesses: tl.tensor,
    slots: tl.tensor,
    stride_slot: tl.tensor,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """List the winners among `length` scores, at least one and at most COLUMNS, and return their number."""
    tl.static_assert(COLUMNS % (THREADS * RUN) == 0, "each thread must hold whole runs")
    spaced = (2 * tl.arange(0, _SAMPLES) + 1) * length // (2 * _SAMPLES)
    sample = tl.load(scores + spaced.to(tl.int64) * stride).to(tl.float32)
    column = tl.arange(0, COLUMNS)
    # Whole runs load as vectors.
    row = tl.load(scores + column.to(tl.int64) * stride, column < tl.cdiv(length, RUN) * RUN).to(tl.float32)
    mean, deviation = mean_and_deviation(sample)  # While the row is on its way.
    tile = tl.reshape(tl.where(column < length, row, float("-inf")), (COLUMNS // (THREADS * RUN), THREADS, RUN))

    threshold = value_of(tl.full((), LOWEST_RANK, tl.int32))
    if length > k:
        threshold, _ = find_threshold(tile, mean, deviation, length, k, guesses, 0)
    winners = pack(tile >= threshold, RUN)
    count = tl.sum(count_bits(winners))
    if count > k:
        above = pack(tile > threshold, RUN)
        winners = above | keep_first(winners ^ above, k - tl.sum(count_bits(above)))
    store_columns(winners, slots, stride_slot)
    return tl.minimum(count, k)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "winners", "stride_winner_row", "guesses"])
def topk_kernel(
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
    guesses: tl.tensor,
    COLUMNS: tl.constexpr,
    HALVINGS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    length, taken_unread = scored_length((lengths, stride_length, width, unscored), index)
    row, slots = scores + index * stride_row_runs * RUN, winners + index * stride_winner_row
    listed = tl.full((), 0, tl.int32)
    # Select with the smallest tile that holds the row.
    for halving in tl.static_range(HALVINGS + 1):
        if (length <= COLUMNS >> halving) & (length > (COLUMNS >> (halving + 1)) * (halving < HALVINGS)):
            listed = _select(
                row, stride_column, length, k, guesses, slots, stride_slot, COLUMNS >> halving, THREADS, RUN
            )
    finish_list(slots, stride_slot, listed, taken_unread, k, 4 * THREADS)
