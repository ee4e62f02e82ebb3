"""Shares out a batch whose lengths only the GPU knows.

A step is one tile of queries against one tile of keys. All steps form one line: request by request, and within a
request query tile by query tile. Every program measures that line for itself and takes an equal stretch of it, so
neither ragged lengths nor a generous output width leave programs idle.

A prepared schedule saves the measuring. It lists *splits*: places on the line, each a request, a tile and a step.
Program p goes from split p to split p + 1 under the current lengths, and the first and last are taken to be the line's
ends. Any path from one end to the other passes every step, so whatever a schedule holds, every score is written. If it
doubles back, some are written more than once, with the same bits.

`CONFIG` is a `launch.Config`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# What loading a query tile costs, in steps. It also puts a tile without keys on the line, to have its counts written.
SETUP_STEPS = tl.constexpr(2)
SPLIT_FIELDS = tl.constexpr(3)
_LARGEST_INT32 = tl.constexpr(2**31 - 1)


class Batch(NamedTuple):
    """A launch may cover only a window of the rows: the `rows` that follow the first `earlier_rows`.

    Rows are numbered within the window.
    """

    cu_seqlen_q: tl.tensor
    stride_boundary: tl.tensor
    k_seqlens: tl.tensor
    stride_length: tl.tensor
    requests: tl.tensor
    rows: tl.tensor
    width: tl.tensor
    earlier_rows: tl.tensor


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
def keep_load(count: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """`count`, which must not be negative, in a form that the compiler cannot compute without `loaded`.

    That keeps a load whose only purpose is to bring its memory into the cache early.
    """
    return tl.maximum(count, tl.minimum(loaded.to(tl.int32), 0))


@triton.jit
def load_boundary(batch: Batch, index: tl.tensor) -> tl.tensor:
    boundary = load_count(batch.cu_seqlen_q, batch.stride_boundary, index, index <= batch.requests)
    return tl.minimum(tl.maximum(boundary - batch.earlier_rows, 0), batch.rows)


@triton.jit
def count_rows_past_window(batch: Batch, request: tl.tensor, later_rows: tl.tensor) -> tl.tensor:
    """How many of the `later_rows` that follow the window belong to a request that has rows within it."""
    end = load_count(batch.cu_seqlen_q, batch.stride_boundary, request + 1, True)
    return tl.minimum(tl.maximum(end - batch.earlier_rows - batch.rows, 0), later_rows)


@triton.jit
def load_keys_and_steps(batch: Batch, request: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A request's number of keys, and the steps in each of its query tiles."""
    keys = load_count(batch.k_seqlens, batch.stride_length, request, request < batch.requests)
    return keys, SETUP_STEPS + tl.cdiv(tl.minimum(keys, batch.width), BLOCK_KEYS)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _survey(
    batch: Batch, request: tl.tensor, first_row: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows of each of these consecutive requests end, and how many steps each has."""
    starts, ends = load_boundary(batch, request), load_boundary(batch, request + 1)
    _, tile_steps = load_keys_and_steps(batch, request, CONFIG.block_keys)
    starts = tl.maximum(starts, first_row)
    if request.type.is_block():
        # With a running maximum, boundaries that go backwards cannot give one row to two requests.
        starts = tl.associative_scan(starts, 0, _larger)
    ends = tl.maximum(starts, ends)
    return ends, tl.cdiv(ends - starts, CONFIG.block_queries).to(tl.int64) * tile_steps


@triton.jit
def _own_stretch(total_steps: tl.tensor, fewest_steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where on the line this program starts, and how many steps it takes."""
    share = tl.cast(fewest_steps, tl.int64)
    if total_steps > share * tl.num_programs(0):  # A call that is short enough to notice a division needs none.
        share = tl.cdiv(total_steps, tl.num_programs(0))
    position = tl.program_id(0) * share
    return position, tl.maximum(tl.minimum(share, total_steps - position), 0).to(tl.int32)


@triton.jit
def _pass_requests(
    ends: tl.tensor, steps: tl.tensor, request: tl.tensor, first_row: tl.tensor, position: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Move past those requests of a survey that end before `position`, which counts from the start of `request`."""
    passed = tl.cumsum(steps, 0) <= position
    request += tl.sum(passed.to(tl.int32), 0)
    return request, tl.max(tl.where(passed, ends, first_row), 0), position - tl.sum(tl.where(passed, steps, 0), 0)


@triton.jit
def _tile_and_step(
    batch: Batch, request: tl.tensor, position: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`position` counts from the start of `request`."""
    _, tile_steps = load_keys_and_steps(batch, request, CONFIG.block_keys)
    tile, step = tl.cast(0, tl.int32), position.to(tl.int32)
    if position >= tile_steps:  # A decoding request has one tile, and is spared the division.
        tile = (position // tile_steps).to(tl.int32)
        step = (position - tile.to(tl.int64) * tile_steps).to(tl.int32)
    return tile, step


@triton.jit
def take_share(batch: Batch, lanes: tl.tensor, fewest_steps: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Find this program's stretch of the line. `lanes` counts the requests that one survey reads.

    Returns its number of steps, the request, tile and step at which it starts, where the rows of the earlier requests
    end, and where the batch's rows end.
    """
    requests = batch.requests
    SURVEYED: tl.constexpr = lanes.shape[0]
    request, first_row = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if requests == 1:
        # A survey would take a good part of such a call's few microseconds.
        end_row, total_steps = _survey(batch, request, first_row, CONFIG)
        position, own_steps = _own_stretch(total_steps, fewest_steps)
        tile, step = _tile_and_step(batch, request, position, CONFIG)
    else:
        first_ends, first_steps = _survey(batch, lanes, first_row, CONFIG)
        end_row, total_steps = tl.max(first_ends, 0), tl.sum(first_steps, 0)
        for first in tl.range(SURVEYED, requests, SURVEYED, num_stages=1):
            ends, steps = _survey(batch, first + lanes, end_row, CONFIG)
            end_row, total_steps = tl.max(ends, 0), total_steps + tl.sum(steps, 0)
        position, own_steps = _own_stretch(total_steps, fewest_steps)

        request, first_row, position = _pass_requests(first_ends, first_steps, request, first_row, position)
        surveyed = tl.cast(SURVEYED, tl.int32)
        while (request == surveyed) & (surveyed < requests):
            ends, steps = _survey(batch, surveyed + lanes, first_row, CONFIG)
            request, first_row, position = _pass_requests(ends, steps, request, first_row, position)
            surveyed += SURVEYED
        tile, step = _tile_and_step(batch, request, position, CONFIG)
    return own_steps, request, tile, step, first_row, end_row


@triton.jit
def load_split(schedule: tl.tensor, program: tl.tensor, requests: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request, tile and step at which a program starts, and the one before it stops."""
    split, listed = schedule + program.to(tl.int64) * SPLIT_FIELDS, (program > 0) & (program < tl.num_programs(0))
    request = tl.load(split, listed, tl.where(program == 0, 0, requests))
    tile, step = tl.load(split + 1, listed, 0), tl.load(split + 2, listed, 0)
    return tl.minimum(tl.maximum(request, 0), requests), tl.maximum(tile, 0), tl.maximum(step, 0)


@triton.jit
def steps_until(split: tl.tuple, request: tl.tensor, tile: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Positive only if `split` lies ahead. If it lies beyond this tile, more than any tile has."""
    last_request, last_tile, last_step = split
    in_request = tl.where(tile == last_tile, last_step - step, tl.where(tile < last_tile, _LARGEST_INT32, 0))
    return tl.where(request == last_request, in_request, tl.where(request < last_request, _LARGEST_INT32, 0))


@triton.jit
def end_of_rows(batch: Batch, requests: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Where the rows of the first `requests` end: the largest of their boundaries, since those may go backwards.

    The first loads do not wait for `requests`, and they bring the lengths into the cache too.
    """
    SURVEYED: tl.constexpr = lanes.shape[0]
    lengths = tl.load(batch.k_seqlens + lanes.to(tl.int64) * batch.stride_length, lanes < batch.requests, 0)
    ends = keep_load(load_boundary(batch, lanes + 1), lengths)
    end_row = tl.maximum(load_boundary(batch, 0), tl.max(tl.where(lanes < requests, ends, 0), 0))
    for first in tl.range(SURVEYED, requests, SURVEYED, num_stages=1):
        ends = load_boundary(batch, first + lanes + 1)
        end_row = tl.maximum(end_row, tl.max(tl.where(first + lanes < requests, ends, 0), 0))
    return end_row
