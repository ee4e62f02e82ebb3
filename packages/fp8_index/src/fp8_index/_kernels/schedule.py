"""Shares out a batch whose lengths only the GPU knows.

A step is one tile of queries against one tile of keys. All steps form one line: request by request, and within a
request query tile by query tile. Every program measures that line for itself and takes an equal stretch of it, so
neither ragged lengths nor a generous output width leave programs idle.

`batch` is (cu_seqlen_q, stride, k_seqlens, stride, requests, rows, width, earlier_rows). A launch may cover only a
window of the batch's rows: the `rows` that follow the first `earlier_rows`. Rows are numbered within the window.
"""

import triton
import triton.language as tl

# What loading a query tile costs, in steps. It also puts a tile without keys on the line, to have its counts written.
SETUP_STEPS = tl.constexpr(2)
_LARGEST_INT32 = tl.constexpr(2**31 - 1)


@triton.jit
def load_count(counts: tl.tensor, stride: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """An entry of an int32 or int64 tensor, clamped to the int32 values that are not negative.

    An integer in place of the tensor stands for the entries `counts + index * stride`.
    """
    entry = counts + tl.cast(index, tl.int64) * stride
    if counts.dtype.is_ptr():
        count = tl.load(entry, live, 0)
    else:
        count = tl.where(live, entry, 0)
    return tl.minimum(tl.maximum(count, 0), _LARGEST_INT32).to(tl.int32)


@triton.jit
def load_boundary(batch: tl.tuple, index: tl.tensor) -> tl.tensor:
    cu_seqlen_q, stride, _, _, requests, rows, _, earlier_rows = batch
    return tl.minimum(tl.maximum(load_count(cu_seqlen_q, stride, index, index <= requests) - earlier_rows, 0), rows)


@triton.jit
def count_rows_past_window(batch: tl.tuple, request: tl.tensor, later_rows: tl.tensor) -> tl.tensor:
    """How many of the `later_rows` that follow the window belong to a request that has rows within it."""
    cu_seqlen_q, stride, _, _, _, rows, _, earlier_rows = batch
    end = load_count(cu_seqlen_q, stride, request + 1, True)
    return tl.minimum(tl.maximum(end - earlier_rows - rows, 0), later_rows)


@triton.jit
def load_keys_and_steps(batch: tl.tuple, request: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A request's number of keys, and the steps in each of its query tiles."""
    _, _, k_seqlens, stride, requests, _, width, _ = batch
    keys = load_count(k_seqlens, stride, request, request < requests)
    return keys, SETUP_STEPS + tl.cdiv(tl.minimum(keys, width), BLOCK_KEYS)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _survey(
    batch: tl.tuple, request: tl.tensor, first_row: tl.tensor, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows of each of these consecutive requests end, and how many steps each has."""
    starts, ends = load_boundary(batch, request), load_boundary(batch, request + 1)
    _, tile_steps = load_keys_and_steps(batch, request, BLOCK_KEYS)
    # With a running maximum, boundaries that go backwards cannot give one row to two requests.
    starts = tl.associative_scan(tl.maximum(starts, first_row), 0, _larger)
    ends = tl.maximum(starts, ends)
    return ends, tl.cdiv(ends - starts, BLOCK_QUERIES).to(tl.int64) * tile_steps


@triton.jit
def measure_line(
    batch: tl.tuple,
    first_row: tl.tensor,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number of steps in the batch, and where its rows end."""
    _, _, _, _, requests, _, _, _ = batch
    total = tl.full((), 0, tl.int64)
    end_row = first_row
    for first in tl.range(0, requests, BLOCK_REQUESTS, num_stages=1):
        ends, steps = _survey(batch, first + tl.arange(0, BLOCK_REQUESTS), end_row, BLOCK_QUERIES, BLOCK_KEYS)
        total += tl.sum(steps)
        end_row = tl.max(ends)
    return total, end_row


@triton.jit
def locate_step(
    batch: tl.tuple,
    first_row: tl.tensor,
    position: tl.tensor,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The request at `position` on the line, its first row, the query tile within it, and the step within that."""
    _, _, _, _, requests, _, _, _ = batch
    request = tl.full((), 0, tl.int32)
    surveyed = tl.full((), 0, tl.int32)
    while (request == surveyed) & (surveyed < requests):
        ends, steps = _survey(batch, surveyed + tl.arange(0, BLOCK_REQUESTS), first_row, BLOCK_QUERIES, BLOCK_KEYS)
        passed = tl.cumsum(steps, 0) <= position
        request += tl.sum(passed.to(tl.int32))
        position -= tl.sum(tl.where(passed, steps, 0))
        first_row = tl.max(tl.where(passed, ends, first_row))
        surveyed += BLOCK_REQUESTS
    _, tile_steps = load_keys_and_steps(batch, request, BLOCK_KEYS)
    tile = position // tile_steps
    return request, first_row, tile.to(tl.int32), (position - tile * tile_steps).to(tl.int32)
