"""What `topk.py` computes, for long rows: a search among a row's candidates, which `candidates.py` finds.

With few rows, `filter_kernel` spreads each over several programs, which fill a segment of scratch memory each.
With many, the program that searches a row filters it too, so that its candidates never leave the cache.
A row's scratch memory is its segments, of `room` candidates each, and then room for k more.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from .candidates import STEP, count_earlier, list_candidates, step_starts, store_passing
from .rows import UNSPECIALIZED, finish_list, scored_length
from .threshold import LOWEST_RANK, describe, find_threshold, value_of

MOST_SEGMENTS = tl.constexpr(32)
_SIZES = [*UNSPECIALIZED, "segments", "room_steps"]


@triton.jit(do_not_specialize=_SIZES)
def filter_kernel(
    scores: tl.tensor,
    stride_row_runs: tl.tensor,
    stride_column: tl.tensor,
    lengths: tl.tensor,
    stride_length: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    unscored: tl.tensor,
    candidates: tl.tensor,
    tallies: tl.tensor,
    segments: tl.tensor,
    room_steps: tl.tensor,
    margin: tl.tensor,
    BLOCK: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE_RUN: tl.constexpr,
    CAPACITY: tl.constexpr,
    WARPS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    index, part = (tl.program_id(0) // segments).to(tl.int64), tl.program_id(0) % segments
    segment = candidates + (index * (segments * room_steps + tl.cdiv(k, STEP)) + part * room_steps) * STEP
    await_earlier_kernels()
    length, _ = scored_length((lengths, stride_length, width, unscored), index)
    row = (scores + index * stride_row_runs * RUN, stride_column, length)
    blocks = tl.cdiv(length, segments * BLOCK)
    start = part * blocks * BLOCK
    end = tl.where(length > CAPACITY, tl.minimum(start + blocks * BLOCK, length), 0)
    room = room_steps * STEP
    tally = list_candidates(row, start, end, k, margin, segment, room, BLOCK, SAMPLES, SAMPLE_RUN, WARPS, RUN)
    tl.store(tallies + tl.program_id(0), tally)


@triton.jit
def _choose(score: tl.tensor, k: tl.tensor, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores without the ties that lose, and the threshold that just the winners then reach."""
    tile = tl.reshape(score, (score.shape[0] // WARPS, WARPS * 32, STEP // 32))
    eligible, mean, deviation = describe(tile)
    threshold = value_of(tl.full((), LOWEST_RANK, tl.int32))
    if eligible > k:
        threshold, passed = find_threshold(tile, mean, deviation, eligible, k, 10, 0)
        if passed > k:
            earlier, ties = count_earlier(score == threshold, WARPS)
            score = tl.where((score == threshold) & (earlier.to(tl.int32) >= ties - (passed - k)), float("-inf"), score)
    return score, threshold


@triton.jit
def _select(
    row: tl.tuple,
    k: tl.tensor,
    scratch: tl.tuple,
    tally: tl.tensor,
    slots: tl.tensor,
    stride_slot: tl.tensor,
    CAPACITY: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """List a row's winners and return their number. `tally` holds each segment's.

    Candidates that exceed a tile take more tiles, in which the winners so far replace what was already seen.
    """
    scores, stride_column, length = row
    candidates, segments, room_steps = scratch
    counts = tally >> 1
    steps = tl.cdiv(counts, STEP)
    starts = (tl.cumsum(steps, 0) - steps) * STEP
    segment_starts = tl.arange(0, tally.shape[0]) * room_steps * STEP
    # After a bad estimate, or none, every column is a candidate.
    unfiltered = (tl.max(counts) > room_steps * STEP) | ((tl.sum(counts) < k) & (tl.max(tally & 1) == 0))
    end = tl.where(unfiltered, length, tl.sum(steps) * STEP)

    step, lane = step_starts(CAPACITY, WARPS), tl.arange(0, STEP)[None, :]
    kept_start = segments * room_steps * STEP
    kept, overlap = tl.full((), 0, tl.int32), tl.cdiv(k, STEP) * STEP
    stop = tl.maximum(end - overlap, tl.minimum(end, 1))
    for first in tl.range(0, stop, CAPACITY - overlap, num_stages=1, disable_licm=True):
        source, is_kept = first + step, step < tl.where(first > 0, overlap, 0)
        # A step lies within one segment. Its start there is a multiple of STEP, so one sum also carries its size.
        into = source - starts
        found = 2 * (segment_starts + into) + tl.minimum(counts - into, STEP)
        found = tl.sum(tl.where((into >= 0) & (into < counts) & ~unfiltered, found, 0), 1, keep_dims=True)
        start = tl.where(is_kept, kept_start + step, found >> 1) // STEP * STEP
        size = tl.where(is_kept, kept - step, found % (2 * STEP))
        candidate = tl.load(candidates + start + lane, lane < tl.cdiv(size, 4) * 4)
        column = (candidate >> 32).to(tl.int32)
        score = tl.where(lane < size, candidate.to(tl.int32).to(tl.float32, bitcast=True), float("-inf"))
        if unfiltered:
            column = tl.where(is_kept, column, source + lane)
            fresh = ~is_kept & (source + lane < length)
            loaded = tl.load(scores + (source + lane).to(tl.int64) * stride_column, fresh)
            score = tl.where(fresh, loaded.to(tl.float32), score)

        score, threshold = _choose(score, k, WARPS)
        slot, kept = count_earlier(score >= threshold, WARPS)
        if first + CAPACITY < end:
            tl.debug_barrier()
            store_passing(candidates + kept_start + slot, column, score, threshold)
            tl.debug_barrier()
        else:
            store_passing(slots + slot.to(tl.int64) * stride_slot, column, score, threshold)
    return kept


@triton.jit(do_not_specialize=[*_SIZES, "winners", "stride_winner_row", "rows"])
def select_kernel(
    scores: tl.tensor,
    stride_row_runs: tl.tensor,
    stride_column: tl.tensor,
    lengths: tl.tensor,
    stride_length: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    unscored: tl.tensor,
    candidates: tl.tensor,
    tallies: tl.tensor | None,
    segments: tl.tensor,
    room_steps: tl.tensor,
    margin: tl.tensor,
    winners: tl.tensor,
    stride_winner_row: tl.tensor,
    stride_slot: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE_RUN: tl.constexpr,
    CAPACITY: tl.constexpr,
    WARPS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Without `tallies`, a program filters its rows itself, and reuses its scratch memory for each."""
    candidates += tl.program_id(0).to(tl.int64) * (segments * room_steps + tl.cdiv(k, STEP)) * STEP
    await_earlier_kernels()
    for number in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=1, disable_licm=True):
        index = tl.cast(number, tl.int64)
        length, taken_unread = scored_length((lengths, stride_length, width, unscored), index)
        row = (scores + index * stride_row_runs * RUN, stride_column, length)
        if tallies is None:
            end, room = tl.where(length > CAPACITY, length, 0), room_steps * STEP
            tl.debug_barrier()
            own = list_candidates(row, 0, end, k, margin, candidates, room, BLOCK, SAMPLES, SAMPLE_RUN, WARPS, RUN)
            tl.debug_barrier()
            tally = tl.full((1,), 0, tl.int32) + own
        else:
            part = tl.arange(0, MOST_SEGMENTS)
            tally = tl.load(tallies + index * segments + part, part < segments, 0)
        slots = winners + index * stride_winner_row
        listed = _select(row, k, (candidates, segments, room_steps), tally, slots, stride_slot, CAPACITY, WARPS)
        finish_list(slots, stride_slot, listed, taken_unread, k, 32 * WARPS)
