# A copy of shared/src/kernel_shared/copied/attention/splits.py. Edit that file and run `nox -s sync`.
"""Splitting a row's keys among several programs, and combining their results. All logarithms are to base 2.

Each split of a row has an *entry*, and a row's entries are consecutive. An entry keeps the row max and the row sum
apart, since a huge maximum would swallow the logarithm of the sum. The backward pass splits the streamed side
likewise. Its entries are float32 sums, which are added in order.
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


class Split(NamedTuple):
    """Which share of the streamed side a job takes, and where the entries of its rows lie."""

    number: tl.tensor
    count: tl.tensor
    first_entry: tl.tensor
    entry_stride: tl.tensor


@triton.jit
def locate_split(
    number: tl.tensor,
    count: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
) -> Split:
    """For a tile that starts at `token`, in a `[B, tokens, heads, D]` result. Only small results are split."""
    row = (tl.where(count > 1, batch, 0) * tokens + token) * heads + head
    return Split(number, count, row * count + number, heads * count)


@triton.jit
def share_of(items: tl.tensor, number: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first item of one of `count` shares, and how many it has. Only later shares can be empty."""
    most = tl.cdiv(items, count)
    first = tl.minimum(number * most, items)
    return first, tl.minimum(most, items - first)


@triton.jit
def share_of_group(
    group: tl.tensor, number: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The keys' kernel shares out a group's query heads, and splits a head's queries only once each is alone.

    Returns a split's first head and how many it has, at least one, and then which share of how many of their queries.
    """
    of_heads = tl.minimum(count, group)
    first = number % of_heads * group // of_heads
    return first, (number % of_heads + 1) * group // of_heads - first, number // of_heads, count // of_heads


@triton.jit
def store_entries(
    pointer: tl.tensor, entries: tl.tensor, exists: tl.tensor, tile: tl.tensor, ENTRY_WIDTH: tl.constexpr
) -> None:
    tl.store(pointer + entries[:, None] * ENTRY_WIDTH + tl.arange(0, tile.shape[1])[None, :], tile, exists[:, None])


@triton.jit
def store_statistics(
    partials: Partials, entries: tl.tensor, exists: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    tl.store(partials.statistics + entries * STATISTICS + ROW_MAX, row_max, exists)
    tl.store(partials.statistics + entries * STATISTICS + ROW_SUM, row_sum, exists)


@triton.jit
def store_split(
    partials: Partials, entries: tl.tensor, exists: tl.tensor, state: SoftmaxState, carry: tl.tensor | None = None
) -> None:
    store_entries(partials.out, entries, exists, state.out, state.out.shape[1])
    store_statistics(partials, entries, exists, state.row_max, state.row_sum)
    if carry is not None:
        tl.store(partials.statistics + entries * STATISTICS + CARRY, carry, exists)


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
