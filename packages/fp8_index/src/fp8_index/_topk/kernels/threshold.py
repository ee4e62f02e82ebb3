"""Searches for a row's threshold: a value with k or more scores at or above it, and at most k above it.

The search narrows a bracket of ranks. A float32's rank is its place among all float32 values, with one place for both
zeros, so a bracket of one rank is a single value however closely the scores cluster. The lowest rank is above `-inf`,
and NaN fails every comparison, so neither is ever counted.
"""

import triton
import triton.language as tl

LOWEST_RANK = tl.constexpr(-0x7F7FFFFF)
HIGHEST_RANK = tl.constexpr(0x7F800000)
# Differences between counts that are smaller than this are mostly noise.
_FEW = tl.constexpr(24)


@triton.jit
def rank_of(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def value_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.float32, bitcast=True)


@triton.jit
def middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _count_from(tile: tl.tensor, value: tl.tensor) -> tl.tensor:
    # A thread adds floats, which leaves the integer units to the comparisons. A warp adds integers in one instruction.
    return tl.sum(tl.sum(tl.sum(tl.where(tile >= value, 1.0, 0.0), 0), 1).to(tl.int32))


@triton.jit
def _log_odds(count: tl.tensor, length: tl.tensor) -> tl.tensor:
    """About 2^23 * log2(count / (length - count)): a float's bits are nearly its logarithm."""
    inside, outside = count.to(tl.float32) + 0.5, (length - count).to(tl.float32) + 0.5
    return (inside.to(tl.int32, bitcast=True) - outside.to(tl.int32, bitcast=True)).to(tl.float32)


@triton.jit
def mean_and_deviation(sample: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    sample = tl.where(tl.abs(sample) < float("inf"), sample, 0.0)
    mean = tl.sum(sample) / sample.shape[0]
    return mean, tl.sum(tl.abs(sample - mean)) / sample.shape[0]


@triton.jit
def describe(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of a tile's eligible scores, and their mean and deviation, which are rough if some are infinite."""
    finite = tl.abs(tile) < float("inf")
    counts, sums = tl.where(tile > float("-inf"), 1.0, 0.0), tl.where(finite, tile, 0.0)
    count, total = tl.split(tl.sum(tl.join(tl.sum(tl.sum(counts, 0), 1), tl.sum(tl.sum(sums, 0), 1)), 0))
    mean = total / tl.maximum(count, 1.0)
    spread = tl.sum(tl.sum(tl.sum(tl.where(finite, tl.abs(tile - mean), 0.0), 0), 1))
    return count.to(tl.int32), mean, spread / tl.maximum(count, 1.0)


@triton.jit
def find_threshold(
    tile: tl.tensor,
    mean: tl.tensor,
    deviation: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    guesses: tl.tensor,
    slack: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The threshold of `length` scores, or one that no eligible score is below if there are at most k.

    Axis 1 of `tile` runs across the threads, and `-inf` fills it up. The first probes are guesses that take the log
    odds of a count to be linear in the score, and usually find a value with exactly k scores at or above it. The later
    ones bisect, which ends within 32 more. A poor guess, even NaN, costs only time. Up to `slack` more than
    k scores may lie above the threshold. The second result is how many reach it, if all `length` are eligible.
    """
    slope = deviation * (0.5 / 2**23)  # Exact for a logistic distribution.
    aim = tl.minimum(k + slack // 2, length)
    wanted_odds = _log_odds(aim, length)
    guess = mean - slope * wanted_odds

    low, high = tl.full((), LOWEST_RANK, tl.int32), tl.full((), HIGHEST_RANK, tl.int32)
    at_least_low, exceed_high = length, tl.full((), 0, tl.int32)
    last_value, last_odds, last_count = guess, wanted_odds, tl.full((), -1, tl.int32)
    guesses_left = tl.cast(guesses, tl.int32)
    while low < high:
        probe = rank_of(guess)
        if guesses_left <= 0:
            # Moving both ends onto scores skips empty stretches, and finds a run of equal scores at once.
            least = tl.min(tl.where(tile >= value_of(low), tile, float("inf")))
            most = tl.max(tl.where(tile <= value_of(high), tile, float("-inf")))
            low, high = rank_of(least), rank_of(most)
            probe = middle(low, high)
        if low < high:
            probe = tl.minimum(tl.maximum(probe, low + 1), high)
            value = value_of(probe)
            count = _count_from(tile, value)
            low, at_least_low = tl.where(count >= k, probe, low), tl.where(count >= k, count, at_least_low)
            high = tl.where(count > k + slack, high, probe - (count < k).to(tl.int32))
            exceed_high = tl.where(count > k, exceed_high, count)

            # Follow the secant until the bracket is nearly empty or the secant leaves it. Then interpolate.
            odds = _log_odds(count, length)
            measurable = (last_count >= 0) & (tl.abs(count - last_count) >= _FEW)
            slope = tl.where(count == last_count, slope * 4, slope)
            slope = tl.where(measurable, (value - last_value) / (last_odds - odds), slope)
            guess = value + slope * (odds - wanted_odds)
            bottom, top, within = value_of(low), value_of(high), at_least_low - exceed_high
            between = bottom + (top - bottom) * ((at_least_low - aim).to(tl.float32) / within.to(tl.float32))
            closed = (low > LOWEST_RANK) & (high < HIGHEST_RANK)
            guess = tl.where(closed & ((within <= _FEW) | (guess <= bottom) | (guess >= top)), between, guess)
            last_value, last_odds, last_count = value, odds, count
        guesses_left -= 1
    return value_of(low), at_least_low
