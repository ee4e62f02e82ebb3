"""Joins the splits that `decode.py` leaves."""

import triton
import triton.language as tl

from ..._common.attention.splits import Partials, combine_splits
from .schedule import BLOCK_REQUESTS, UNSPECIALIZED, Positions, assign_slots, pick


@triton.jit(do_not_specialize=UNSPECIALIZED)
def combine_kernel(
    out: tl.tensor,
    partials: Partials,
    cache_seqlens: Positions,
    seq_start: Positions | None,
    batch: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    spare_slots: tl.tensor,
    shortest: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """One program owns BLOCK_FEATURES features of one head of one request."""
    request, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    features = tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    request_block = request // BLOCK_REQUESTS
    assigned = assign_slots(cache_seqlens, seq_start, request_block, batch, capacity, window, spare_slots, shortest)
    own = pick(assigned, assigned.request == request)
    first_entry = (request_block.to(tl.int64) * heads + head) * slots + own.first_slot
    result, _lse = combine_splits(partials, first_entry, own.count, features, WIDTH, BLOCK_SPLITS, CARRIES=True)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + features, result, features < SIZE)
