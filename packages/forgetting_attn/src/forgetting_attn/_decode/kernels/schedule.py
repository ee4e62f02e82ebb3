"""Cuts the requests' live keys into splits of about equal size, from lengths that only the GPU knows.

Each block of BLOCK_REQUESTS requests has `spare_slots` slots, plus one per request for rounding up, and assigns them in
proportion to the lengths. Every program works that out for itself, which is cheaper than another launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK_REQUESTS = tl.constexpr(128)


UNSPECIALIZED = ["batch", "capacity", "window", "spare_slots", "shortest", "slots", "heads"]


class Positions(NamedTuple):
    """One for each request."""

    pointer: tl.tensor
    stride: tl.tensor


class Splits(NamedTuple):
    """One request's share of its block's slots."""

    request: tl.tensor
    first_slot: tl.tensor
    count: tl.tensor
    stop: tl.tensor
    """One past the newest key."""
    length: tl.tensor
    """How many keys the query sees."""


@triton.jit
def _load_positions(positions: Positions, requests: tl.tensor, batch: tl.tensor, limit: tl.tensor) -> tl.tensor:
    values = tl.load(positions.pointer + requests.to(tl.int64) * positions.stride, requests < batch, 0)
    return tl.minimum(tl.maximum(values, 0), limit).to(tl.int32)


@triton.jit
def assign_slots(
    cache_seqlens: Positions,
    seq_start: Positions | None,
    request_block: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    spare_slots: tl.tensor,
    shortest: tl.tensor,
) -> Splits:
    """The `Splits` of a whole block of requests, as vectors."""
    requests = request_block * BLOCK_REQUESTS + tl.arange(0, BLOCK_REQUESTS)
    stops = _load_positions(cache_seqlens, requests, batch, capacity)
    lengths = tl.minimum(stops, window)
    if seq_start is not None:
        lengths = tl.minimum(lengths, stops - _load_positions(seq_start, requests, batch, stops))
    fair_share = tl.cdiv(tl.sum(lengths.to(tl.int64), 0), spare_slots)
    counts = tl.cdiv(lengths, tl.maximum(fair_share, shortest)).to(tl.int32)
    return Splits(requests, tl.cumsum(counts, 0) - counts, counts, stops, lengths)


@triton.jit
def pick(block: Splits, chosen: tl.tensor) -> Splits:
    """The one request that is `chosen`, or zeros if none is."""
    return Splits(
        tl.sum(tl.where(chosen, block.request, 0), 0),
        tl.sum(tl.where(chosen, block.first_slot, 0), 0),
        tl.sum(tl.where(chosen, block.count, 0), 0),
        tl.sum(tl.where(chosen, block.stop, 0), 0),
        tl.sum(tl.where(chosen, block.length, 0), 0),
    )
