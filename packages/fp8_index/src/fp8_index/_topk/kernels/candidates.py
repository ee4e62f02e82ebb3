"""Thins a long row out to its candidates: the columns that beat a bound estimated from a sample.

The bound is a place in the order of the result, by score and then by column, so ties thin out like any other scores.
If at least k columns beat it, the winners are among them. A candidate is an int64: its column above its score's bits.

A row of a tile is a step: what a warp loads at once. Warps take the rows in turn, so `step_starts` orders them to give
each warp consecutive columns.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ..._common.interpreter import is_interpreted
from .threshold import LOWEST_RANK, describe, find_threshold, rank_of, value_of

_COMPILED = tl.constexpr(not is_interpreted())
STEP = tl.constexpr(128)
"""A vector load by each thread of a warp. Scratch memory is laid out in whole steps."""


@triton.jit
def step_starts(SIZE: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    step = tl.arange(0, SIZE // STEP)[:, None]
    return step % WARPS * (SIZE // WARPS) + step // WARPS * STEP


@triton.jit
def _sum_before(counts: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Along an axis within a thread. Triton 3.6 cannot compile a scan of a tensor that is narrower than its layout."""
    place = tl.arange(0, counts.shape[AXIS])
    for axis in tl.static_range(len(counts.shape)):
        if axis != AXIS:
            place = tl.expand_dims(place, axis)
    before = tl.zeros_like(counts)
    for earlier in tl.static_range(counts.shape[AXIS] - 1):
        before = tl.where(place > earlier, before + tl.sum(tl.where(place == earlier, counts, 0), AXIS, True), before)
    return before


@triton.jit
def _as_integer(count: tl.tensor) -> tl.tensor:
    """Above 2^23, floats are one apart. Subnormals would save the subtraction, but ptxas 12.8 miscompiles them here."""
    return (count + 2.0**23).to(tl.int32, bitcast=True) - 0x4B000000


@triton.jit
def count_earlier(flags: tl.tensor, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many flags are set before each in column order, and in all."""
    SHAPE: tl.constexpr = (flags.shape[0] // (4 * WARPS), 4, WARPS, 32, STEP // 32)
    ones = tl.where(tl.reshape(flags, SHAPE), 1.0, 0.0)  # A thread counts in floats, which relieves the integer units.
    of_thread = _as_integer(tl.sum(ones, 4, keep_dims=True))

    # A step's count fits a byte, so one scan across a warp serves a group of four steps.
    byte = 8 * tl.arange(0, 4)[None, :, None, None, None]
    packed = tl.sum(of_thread << byte, 1, keep_dims=True)
    of_step = tl.sum(packed, 3, keep_dims=True) >> byte & 255
    of_group = tl.sum(of_step, 1, keep_dims=True)
    once = tl.reshape(tl.where(tl.arange(0, STEP // 32) == 0, packed, 0), (SHAPE[0] * WARPS, STEP))
    earlier_threads = tl.reshape(tl.cumsum(once, 1), (SHAPE[0], 1, WARPS, 32, STEP // 32)) - packed
    earlier = (earlier_threads >> byte & 255) + _sum_before(of_step, 1)
    earlier += _sum_before(of_group, 0)

    # One exchange among the warps gives every thread the count up to each of them.
    last, warp = tl.arange(0, WARPS)[:, None, None, None, None], tl.arange(0, WARPS)[None, None, :, None, None]
    up_to = tl.sum(tl.where(warp <= last, tl.sum(of_group, 0, keep_dims=True), 0), 2, keep_dims=True)
    earlier += tl.sum(tl.where(warp == last + 1, up_to, 0), 0, keep_dims=True)
    total = tl.where(last == WARPS - 1, up_to, 0)
    for _ in tl.static_range(5):
        total = tl.sum(total, 0)

    return tl.reshape((earlier + _as_integer(_sum_before(ones, 4))).to(tl.uint32), flags.shape), total


@triton.jit
def store_passing(pointers: tl.tensor, column: tl.tensor, score: tl.tensor, least: tl.tensor) -> None:
    """Store the columns whose score is at least `least`: as candidates, or by themselves where `pointers` are to int32.

    `tl.store` would first pass everything through shared memory, into a layout of its own.
    """
    WIDE: tl.constexpr = pointers.dtype.element_ty == tl.int64
    if _COMPILED and is_cuda():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ge.f32 p, $3, $4; @p st.global"
            + (".v2.b32 [$1], {$3, $2}; }" if WIDE else ".b32 [$1], $2; }"),
            "=r,l,r,f,f",
            [pointers.to(tl.int64), column, score, least],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    elif WIDE:
        tl.store(pointers, column.to(tl.int64) << 32 | score.to(tl.uint32, bitcast=True).to(tl.int64), score >= least)
    else:
        tl.store(pointers, column, score >= least)


@triton.jit
def _load(row: tl.tuple, first: tl.tensor, lane: tl.tensor, end: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The block from column `first`, with `-inf` from `end` on."""
    scores, stride, _ = row
    pointers = scores + tl.cast(first, tl.int64) * stride + lane.to(tl.int64) * stride
    if end - first >= lane.numel:
        block = tl.load(pointers)
    else:
        # Whole runs load as vectors.
        block = tl.load(pointers, lane < tl.cdiv(end - first, RUN) * RUN)
        block = tl.where(lane < end - first, block.to(tl.float32), float("-inf")).to(block.dtype)
    return block


@triton.jit
def _estimate_bound(
    row: tl.tuple, k: tl.tensor, margin: tl.tensor, SAMPLES: tl.constexpr, SAMPLE_RUN: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rank of the bound's score, and the column from which that very score no longer passes."""
    scores, stride, length = row
    # One run from each of PLACES equal parts, at a hashed offset so that no period of the scores can hide from it.
    PLACES: tl.constexpr = SAMPLES // SAMPLE_RUN
    part, runs = tl.arange(0, PLACES), length // SAMPLE_RUN
    hashed = (part + 1).to(tl.uint32) * 0x9E3779B1
    offset = ((hashed ^ hashed >> 15) * 0x85EBCA6B >> 16).to(tl.float32) * 2.0**-16
    place = tl.minimum(((part + offset) * (runs / PLACES)).to(tl.int32), runs - 1) * SAMPLE_RUN
    column = place[:, None] + tl.arange(0, SAMPLE_RUN)[None, :]
    sample = tl.load(scores + column.to(tl.int64) * stride).to(tl.float32)
    tile = tl.reshape(sample, (PLACES // (32 * WARPS), 32 * WARPS, SAMPLE_RUN))

    # The winners in the sample are about Poisson distributed, which a square root turns into a deviation of 1/2.
    root = tl.sqrt(k.to(tl.float32) * SAMPLES / length) + margin / 2
    wanted = tl.maximum((root * root).to(tl.int32), 1)
    slack = wanted // 8
    eligible, mean, deviation = describe(tile)
    rank, ties_end = tl.full((), LOWEST_RANK, tl.int32), length
    if eligible > wanted:
        bound, passed = find_threshold(tile, mean, deviation, eligible, wanted, 6, slack)
        rank = rank_of(bound)
        if passed > wanted + slack:
            tied = tl.sum((sample == bound).to(tl.int32), 1)
            enough = tl.cumsum(tied, 0) >= wanted - tl.sum((sample > bound).to(tl.int32))
            ties_end = tl.min(tl.where(enough, place + SAMPLE_RUN, length))
    return rank, ties_end


@triton.jit
def list_candidates(
    row: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    margin: tl.tensor,
    segment: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE_RUN: tl.constexpr,
    WARPS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """List the candidates from `start` to `end` in `segment`, in column order, and return a tally.

    That is twice their number, plus 1 if every eligible score passed. A number above `room` stands for an overflow.
    """
    tally = tl.full((), 0, tl.int32)
    if start < end:
        step = step_starts(BLOCK, WARPS)
        lane = step + tl.arange(0, STEP)[None, :]
        upcoming = _load(row, start, lane, end, RUN)
        rank, ties_end = _estimate_bound(row, k, margin, SAMPLES, SAMPLE_RUN, WARPS)
        count = tl.full((), 0, tl.int32)
        for first in tl.range(start, end, BLOCK, num_stages=1, disable_licm=True):
            score, upcoming = upcoming.to(tl.float32), _load(row, first + BLOCK, lane, end, RUN)
            least = tl.where(step < ties_end - first, value_of(rank), value_of(rank + 1))
            earlier, passed = count_earlier(score >= least, WARPS)
            if count + passed <= room:
                store_passing(segment + count + earlier, first | lane, score, least)
            count += passed
        tally = 2 * tl.minimum(count, room + 1) + ((rank == LOWEST_RANK) & (ties_end == row[2])).to(tl.int32)
    return tally
