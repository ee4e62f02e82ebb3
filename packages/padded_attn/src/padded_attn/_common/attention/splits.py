# A copy of shared/src/kernel_shared/copied/attention/splits.py. Edit that file and run `nox -s sync`.
"""Splitting a row's keys among several programs, and combining their results. All logarithms are to base 2.

Each split of a row has an *entry*, and a row's entries are consecutive. An entry keeps the row max and the row sum
apart, since a huge maximum would swallow the logarithm of the sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .softmax import NO_LOGIT, SoftmaxState, advance_softmax, finish_rows

STATISTICS = tl.constexpr(3)
ROW_MAX = tl.constexpr(0)
ROW_SUM = tl.constexpr(1)
CARRY = tl.constexpr(2)  # A bias on the logits of all the row's later splits.


class Partials(NamedTuple):
    out: tl.tensor
    """float32 `[entry, padded value size]`"""
    statistics: tl.tensor
    """float32 `[entry, STATISTICS]`"""


@triton.jit
def store_split(
    partials: Partials, entries: tl.tensor, exists: tl.tensor, state: SoftmaxState, carry: tl.tensor | None = None
) -> None:
    WIDTH: tl.constexpr = state.out.shape[1]
    tl.store(partials.out + entries[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], state.out, exists[:, None])
    statistics = partials.statistics + entries * STATISTICS
    tl.store(statistics + ROW_MAX, state.row_max, exists)
    tl.store(statistics + ROW_SUM, state.row_sum, exists)
    if carry is not None:
        tl.store(statistics + CARRY, carry, exists)


@triton.jit
def combine_splits(
    partials: Partials,
    first_entry: tl.tensor,
    count: tl.tensor,
    features: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    CARRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some features of one row's output, and its log-sum-exp. A row without weight gives zeros and -inf."""
    out = tl.full(features.shape, 0, tl.float32)
    row_max, row_sum = tl.full([], NO_LOGIT, tl.float32), tl.full([], 0, tl.float32)
    carried = tl.full([], 0, tl.float32)
    for first in range(0, count, BLOCK_SPLITS):
        numbers = first + tl.arange(0, BLOCK_SPLITS)
        entries, exists = first_entry + numbers, numbers < count
        statistics = partials.statistics + entries * STATISTICS
        parts = tl.load(partials.out + entries[:, None] * WIDTH + features[None, :], exists[:, None], 0.0)
        maxima, sums = tl.load(statistics + ROW_MAX, exists, float("-inf")), tl.load(statistics + ROW_SUM, exists, 0.0)
        if CARRIES:
            carries = tl.load(statistics - STATISTICS + CARRY, exists & (numbers > 0), 0.0)
            maxima += carried + tl.cumsum(carries, 0)
            carried += tl.sum(carries, 0)
        shares, rescale, row_max = advance_softmax(row_max, maxima)
        out = out * rescale + tl.sum(parts * shares[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(sums * shares, 0)
    row = finish_rows(row_max, row_sum, True)
    return tl.where(row.live, out * row.factor, 0.0), row.lse
