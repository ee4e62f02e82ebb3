"""Joins the splits of the two kernels that hold queries. The shared `sum_splits.py` adds up the gradients."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.splits import Partials, combine_splits
from .blocks import (
    BLOCK,
    DELTA,
    LSE,
    ROW_FIELDS,
    SUM_FIELDS,
    UNSPECIALIZED,
    field,
    load_block,
    sequence_fields,
    split_row_sums,
    store_delta,
)

_SUMMED_SPLITS = tl.constexpr(16)


@triton.jit
def _query_slot(number: tl.tensor, slots: tl.tensor, first_query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The batch x head and the slot, counting the slots from the first query's on."""
    first_slot = first_query // BLOCK
    return number // (slots - first_slot), first_slot + number % (slots - first_slot)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def combine_outputs_kernel(
    partials: Partials,
    out: tl.tensor,
    all_sums: tl.tensor,
    plan: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """One program owns one place of a slot, since even a place without a query needs its LSE."""
    await_earlier_kernels()
    batch_head, slot = _query_slot(tl.program_id(0) // BLOCK, slots, first_query)
    block, place = load_block(plan, batch_head, slot, slots), tl.program_id(0) % BLOCK
    if block.number * BLOCK >= block.length:
        return
    position = block.number * BLOCK + place
    token = block.origin + position - first_query
    lse = float("inf")
    if (position < block.length) & (token >= 0):
        row, features = (batch_head // heads * tokens + token) * heads + batch_head % heads, tl.arange(0, WIDTH)
        result, row_lse = combine_splits(partials, row * splits, splits, features, WIDTH, BLOCK_SPLITS, CARRIES=False)
        tl.store(out + row * SIZE + features, result, features < SIZE)
        lse = tl.where(block.real, row_lse, lse)
    tl.store(field(sequence_fields(all_sums, batch_head, slot, slots, SUM_FIELDS, BLOCK), LSE) + place, lse)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def correct_deltas_kernel(
    row_sums: tl.tensor,
    all_rows: tl.tensor,
    plan: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    splits: tl.tensor,
) -> None:
    """Adds up the splits' row sums, and does with them what `store_delta` explains. One program owns one slot."""
    await_earlier_kernels()
    batch_head, slot = _query_slot(tl.program_id(0), slots, first_query)
    block, rows = load_block(plan, batch_head, slot, slots), tl.arange(0, BLOCK)
    if block.number * BLOCK >= block.length:
        return
    totals = tl.zeros([_SUMMED_SPLITS, BLOCK], tl.float32)
    for first in range(0, splits, _SUMMED_SPLITS):
        numbers = first + tl.arange(0, _SUMMED_SPLITS)[:, None]
        own = split_row_sums(row_sums, batch_head, slot, slots, first_query, numbers, splits)
        totals += tl.load(own + rows[None, :], numbers < splits, 0.0)
    row_data = sequence_fields(all_rows, batch_head, slot, slots, ROW_FIELDS, BLOCK)
    delta = tl.load(field(row_data, DELTA) + rows)
    tl.debug_barrier()  # Several threads may read a row's delta, which one of them overwrites.
    store_delta(row_data, rows, delta, tl.sum(totals, 0))
