"""Finds the segment that a slot or a token belongs to. A *segment* is a sequence, or the padding at one end of a row.

A crowded row is first surveyed by *cells*: BLOCK tokens each, counted from the start of the row. A long segment is
longer than a cell. So at most one starts in a cell, and the cell's tokens of short segments are consecutive.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from .blocks import BLOCK
from .short import LONGEST_SHORT, pack_extent

# cells[cell, field], with one more row for the totals
CELL_FIELDS = tl.constexpr(7)
LONG_ORIGIN = tl.constexpr(0)  # Of the long segment that starts in the cell.
LONG_LENGTH = tl.constexpr(1)  # 0 if none does.
LONG_REAL = tl.constexpr(2)
FIRST_SHORT = tl.constexpr(3)  # The cell's tokens of short segments start here,
STOP_SHORT = tl.constexpr(4)  # and stop here.
EARLIER_SLOTS = tl.constexpr(5)  # Those of the long segments that start in earlier cells,
EARLIER_TOKENS = tl.constexpr(6)  # and their tokens.

_CHUNK = tl.constexpr(1024)


class Boundaries(NamedTuple):
    """Where each row of the batch is cut into segments."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    stride: tl.tensor


@triton.jit
def _segment_origin(
    boundaries: tl.tensor, stride: tl.tensor, segment: tl.tensor, count: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """`count` boundaries cut a row into `count + 1` segments."""
    inner = tl.load(boundaries + (segment - 1).to(tl.int64) * stride, (segment > 0) & (segment <= count), 0)
    return tl.where(segment > count, keys, tl.minimum(tl.maximum(inner, 0), keys).to(tl.int32))


@triton.jit
def find_segment(
    boundaries: tl.tensor, stride: tl.tensor, slot: tl.tensor, count: tl.tensor, keys: tl.tensor, PACKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Segment s has the slots from `origin // BLOCK + s` on, which leaves room for its partial last block."""
    low, high = tl.zeros_like(slot), count + 1
    while high - low > 1:
        middle = (low + high) // 2
        starts_before = _segment_origin(boundaries, stride, middle, count, keys) // BLOCK + middle <= slot
        low, high = tl.where(starts_before, middle, low), tl.where(starts_before, high, middle)
    origin = _segment_origin(boundaries, stride, low, count, keys)
    length = tl.maximum(_segment_origin(boundaries, stride, low + 1, count, keys) - origin, 0)
    real = low > 0
    if PACKED:
        real &= low < count
    return origin, length, slot - origin // BLOCK - low, real


@triton.jit
def count_long_slots(cells: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(cells + tl.cdiv(keys, BLOCK) * CELL_FIELDS + EARLIER_SLOTS)


@triton.jit
def find_long_segment(
    cells: tl.tensor, slot: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`find_segment` for a crowded row. An unused slot lies beyond the end of whatever starts in the last cell."""
    high = tl.cdiv(keys, BLOCK)
    low = tl.where(slot < count_long_slots(cells, keys), 0, high - 1)
    while high - low > 1:
        middle = (low + high) // 2
        starts_before = tl.load(cells + middle * CELL_FIELDS + EARLIER_SLOTS) <= slot
        low, high = tl.where(starts_before, middle, low), tl.where(starts_before, high, middle)
    cell = cells + low * CELL_FIELDS
    number = slot - tl.load(cell + EARLIER_SLOTS)
    return tl.load(cell + LONG_ORIGIN), tl.load(cell + LONG_LENGTH), number, tl.load(cell + LONG_REAL) != 0


@triton.jit(do_not_specialize=["count", "search_steps", "keys"])
def survey_cells_kernel(
    boundaries: Boundaries,
    cells: tl.tensor,
    extents: tl.tensor,
    count: tl.tensor,
    search_steps: tl.tensor,
    keys: tl.tensor,
) -> None:
    """One program owns one cell, and finds the segment of each of its tokens."""
    await_earlier_kernels()
    start = tl.program_id(0) * BLOCK
    tokens = start + tl.arange(0, BLOCK)
    low = tl.zeros_like(tokens)
    high, origin, stop = low + count + 1, low, low + keys
    # A segment ends at the nearest boundaries that the search has met. So segments never overlap, and always fit in the
    # workspace, even if the boundaries decrease.
    for _ in range(search_steps):
        middle = (low + high) // 2
        boundary = _segment_origin(boundaries.pointer, boundaries.stride, middle, count, keys)
        before = boundary <= tokens
        low, origin = tl.where(before, middle, low), tl.where(before, tl.maximum(origin, boundary), origin)
        high, stop = tl.where(before, high, middle), tl.where(before, stop, tl.minimum(stop, boundary))
    length, real = stop - origin, (low > 0) & (low < count)
    short = (tokens < keys) & (length <= LONGEST_SHORT)
    starts_long = (tokens == origin) & (length > LONGEST_SHORT)

    tl.store(extents + tokens, pack_extent(tokens - origin, length, real), short)
    cell = cells + tl.program_id(0) * CELL_FIELDS
    tl.store(cell + LONG_ORIGIN, tl.sum(tl.where(starts_long, origin, 0)))
    tl.store(cell + LONG_LENGTH, tl.sum(tl.where(starts_long, length, 0)))
    tl.store(cell + LONG_REAL, tl.sum((starts_long & real).to(tl.int32)))
    tl.store(cell + FIRST_SHORT, tl.min(tl.where(short, tokens, start + BLOCK)))
    tl.store(cell + STOP_SHORT, tl.max(tl.where(short, tokens + 1, start)))


@triton.jit(do_not_specialize=["cell_count"])
def assign_slots_kernel(cells: tl.tensor, cell_count: tl.tensor) -> None:
    """A single program gives the long segments consecutive slots."""
    await_earlier_kernels()
    earlier_slots, earlier_tokens = 0, 0
    for first in range(0, cell_count + 1, _CHUNK):
        numbers = first + tl.arange(0, _CHUNK)
        rows = cells + numbers * CELL_FIELDS
        lengths = tl.load(rows + LONG_LENGTH, numbers < cell_count, 0)
        blocks = (lengths + BLOCK - 1) // BLOCK
        tl.store(rows + EARLIER_SLOTS, earlier_slots + tl.cumsum(blocks, 0) - blocks, numbers <= cell_count)
        tl.store(rows + EARLIER_TOKENS, earlier_tokens + tl.cumsum(lengths, 0) - lengths, numbers <= cell_count)
        earlier_slots += tl.sum(blocks)
        earlier_tokens += tl.sum(lengths)
