"""The columns of each row's k highest scores, in ascending order, then -1.

One program owns one chunk of a row. It reads the chunk once, into registers, finds its threshold there, and lists the
columns at or above it. A row of several chunks takes more rounds: each chunk's winners, side by side, are the next
round's row. They stay in column order, so a tie goes to the lower column in every round.
"""

import triton
import triton.language as tl

from ..._score.kernels.schedule import load_count
from .bitsets import count_bits, keep_first, pack, store_columns
from .threshold import LOWEST_RANK, find_threshold, mean_and_deviation, value_of

_SAMPLES = tl.constexpr(256)


@triton.jit
def _prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Have one thread ask for `size` bytes to be brought into L2. Needs sm90, and multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [start.to(tl.int64), size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _select(
    scores: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    guesses: tl.tensor,
    first_column: tl.tensor,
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
    store_columns(winners, first_column, slots, stride_slot)
    return tl.minimum(count, k)


@triton.jit(
    do_not_specialize=[
        "stride_row_runs",
        "lengths",
        "stride_length",
        "width",
        "columns",
        "winners",
        "stride_winner_row",
        "winner_scores",
        "k",
        "chunks",
        "earlier_rounds",
        "earlier_chunk",
        "unscored",
        "guesses",
        "lookahead",
    ]
)
def topk_kernel(
    scores: tl.tensor,
    stride_row_runs: tl.tensor,
    stride_column: tl.tensor,
    lengths: tl.tensor,
    stride_length: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    winners: tl.tensor,
    stride_winner_row: tl.tensor,
    stride_slot: tl.tensor,
    winner_scores: tl.tensor,
    k: tl.tensor,
    chunks: tl.tensor,
    earlier_rounds: tl.tensor,
    earlier_chunk: tl.tensor,
    unscored: tl.tensor,
    guesses: tl.tensor,
    lookahead: tl.tensor,
    CHUNK: tl.constexpr,
    HALVINGS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """One round. `lengths` and `width` describe the first round's rows, and the row stride counts runs of RUN scores.

    After the first round, `columns` lies like `scores` and names each score's original column. Before the last round,
    which has one chunk, `winner_scores` lies like `winners`. A row of at most `unscored` columns takes them all unread.
    """
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    length = load_count(lengths, stride_length, row, True)

    # A chunk fills a multiprocessor's registers, so memory would idle during the search but for this.
    if PREFETCH:
        tl.static_assert(RUN * scores.dtype.element_ty.primitive_bitwidth == 128, "a prefetch takes runs of 16 bytes")
        later = tl.program_id(0) + lookahead
        later_row, later_column = (later // chunks).to(tl.int64), later % chunks * CHUNK
        wanted = (later < tl.num_programs(0)) & (earlier_rounds == 0)
        later_length = tl.minimum(load_count(lengths, stride_length, later_row, wanted), width)
        later_bytes = tl.minimum(tl.maximum(later_length - later_column, 0), CHUNK) // 4 * 16
        _prefetch(scores + later_row * stride_row_runs * RUN + later_column, later_bytes)

    length = tl.minimum(length, width)
    taken_unread = tl.where(length <= unscored, length, 0)
    length -= taken_unread
    for _ in tl.range(0, earlier_rounds, num_stages=1):
        length = tl.cdiv(length, earlier_chunk) * k
    first_column = chunk * CHUNK
    length = tl.minimum(length - first_column, CHUNK)
    if (length <= 0) & (chunks > 1):
        return

    # Select with the smallest tile that holds the chunk.
    row_start = row * stride_row_runs * RUN
    first_slot = row * stride_winner_row + chunk * k
    count = taken_unread
    for halving in tl.static_range(HALVINGS + 1):
        if (length <= CHUNK >> halving) & (length > (CHUNK >> (halving + 1)) * (halving < HALVINGS)):
            start = scores + row_start + first_column.to(tl.int64) * stride_column
            slots = winners + first_slot
            count = _select(
                start,
                stride_column,
                length,
                k,
                guesses,
                first_column,
                slots,
                stride_slot,
                CHUNK >> halving,
                THREADS,
                RUN,
            )

    # Pad the list, and turn what other threads listed into what the next round or the caller needs.
    tl.debug_barrier()
    listed = count - taken_unread
    reread = tl.where((chunks > 1) | (earlier_rounds > 0), listed, 0)
    for first in tl.range(listed - reread, k, 4 * THREADS, num_stages=1):
        slot = first + tl.arange(0, 4 * THREADS)
        place = first_slot + slot.to(tl.int64) * stride_slot
        position = tl.load(winners + place, slot < reread, 0)
        original = tl.load(columns + row_start + position, slot < tl.where(earlier_rounds > 0, reread, 0))
        source = scores + row_start + position.to(tl.int64) * stride_column
        score = tl.load(source, slot < tl.where(chunks > 1, reread, 0), float("-inf")).to(tl.float32)
        column = tl.where(slot < reread, tl.where(earlier_rounds > 0, original, position), slot)
        tl.store(winners + place, tl.where(slot < count, column, -1), slot < k)
        tl.store(winner_scores + place, score, slot < tl.where(chunks > 1, k, 0))
