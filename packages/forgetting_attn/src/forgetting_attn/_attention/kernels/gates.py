"""The running sums of the gates, and the gates' gradient. One program owns one slot of BLOCK_HEADS heads."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.schedule import clear_schedule
from .blocks import (
    BALANCE,
    BLOCK,
    FIRST_KEY_BLOCK,
    KEY_MASS,
    LAST_QUERY_BLOCK,
    LENGTH,
    LONG_SLOTS,
    NUMBER,
    ORIGIN,
    PLAN_FIELDS,
    PREFIX,
    PREFIX_LOW,
    REAL,
    ROW_FIELDS,
    SHORT_FIRST,
    SUFFIX,
    SUM_FIELDS,
    SUMMARY_FIELDS,
    TOTAL,
    field,
    load_block,
    plan_entry,
    sequence_fields,
)
from .segments import Boundaries, count_long_slots, find_long_segment, find_segment

# Lower gates are raised to this, which keeps every sum finite. Its exponential is zero whatever logit is added, up to
# a million, where float32 has long stopped telling logits apart.
GATE_FLOOR = tl.constexpr(-(2.0**20))


class Gates(NamedTuple):
    pointer: tl.tensor
    batch_stride_times_16: tl.tensor
    """Always a multiple of 16, or Triton would compile anew for some lengths."""
    token_stride: tl.tensor
    head_stride: tl.tensor


@triton.jit
def own_slot(heads: tl.tensor, slots: tl.tensor, BLOCK_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    head_blocks = tl.cdiv(heads, BLOCK_HEADS)
    batch_slot = tl.program_id(0) // head_blocks
    return (
        batch_slot // slots,
        batch_slot % slots,
        tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS),
    )


@triton.jit
def gate_pointers(g: Gates, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    row = g.pointer + batch.to(tl.int64) * (g.batch_stride_times_16 >> 4)
    return row + tokens.to(tl.int64)[None, :] * g.token_stride + head.to(tl.int64)[:, None] * g.head_stride


@triton.jit
def load_gates(g: Gates, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """In float64 and base 2."""
    gates = tl.load(gate_pointers(g, batch, head, tokens), counted, 0.0).to(tl.float64)
    return tl.where(gates < GATE_FLOOR, GATE_FLOOR, gates) * tl.full([], LOG2_E, tl.float64)


@triton.jit(do_not_specialize=["count", "keys", "heads", "slots", "schedule_size"])
def sum_gates_kernel(
    g: Gates,
    boundaries: Boundaries | None,
    cells: tl.tensor | None,
    sums: tl.tensor,
    plan: tl.tensor,
    summary: tl.tensor | None,
    count: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    schedule: tl.tensor,
    schedule_size: tl.tensor,
    PACKED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Without a `summary` the plan is final. With one, it holds the diagonal alone until `prune_kernel` widens it.

    A crowded row comes with `cells` in place of `boundaries`.
    """
    await_earlier_kernels()
    clear_schedule(schedule, schedule_size)
    batch, slot, head = own_slot(heads, slots, BLOCK_HEADS)
    batch_head, live_head = batch * heads + head, head < heads
    if cells is not None:
        origin, length, number, real = find_long_segment(cells, slot, keys)
    elif boundaries is None:
        origin, length, number, real = 0, keys, slot, slot >= 0
    else:
        own = boundaries.pointer + batch.to(tl.int64) * boundaries.batch_stride
        origin, length, number, real = find_segment(own, boundaries.stride, slot, count, keys, PACKED)

    entry = plan_entry(plan, batch_head, slot, slots)
    tl.store(entry + ORIGIN, origin, live_head)
    tl.store(entry + LENGTH, length, live_head)
    tl.store(entry + NUMBER, number, live_head)
    tl.store(entry + REAL, real.to(tl.int32), live_head)
    tl.store(entry + FIRST_KEY_BLOCK, 0 if summary is None else number, live_head)
    tl.store(entry + LAST_QUERY_BLOCK, slots if summary is None else number, live_head)
    tl.store(entry + LONG_SLOTS, 0 if cells is None else count_long_slots(cells, keys), live_head)
    for unset in tl.static_range(SHORT_FIRST, PLAN_FIELDS):
        tl.store(entry + unset, 0, live_head)
    if cells is not None:
        # The short sequences lie where the unused slots would.
        if number * BLOCK >= length:
            return

    # A sequence's first gate is in no sum.
    lanes = tl.arange(0, BLOCK)
    positions = number * BLOCK + lanes
    counted = live_head[:, None] & ((positions > 0) & (positions < tl.where(real, length, 0)))[None, :]
    prefix = tl.cumsum(load_gates(g, batch, head, origin + positions, counted), 1)
    total = tl.sum(tl.where(lanes[None, :] == BLOCK - 1, prefix, 0.0), 1)
    suffix = (total[:, None] - prefix).to(tl.float32)

    fields = sequence_fields(sums, batch_head[:, None], slot, slots, SUM_FIELDS, BLOCK)
    high = prefix.to(tl.float32)
    tl.store(field(fields, PREFIX) + lanes[None, :], high, live_head[:, None])
    tl.store(field(fields, PREFIX_LOW) + lanes[None, :], (prefix - high).to(tl.float32), live_head[:, None])
    tl.store(field(fields, SUFFIX) + lanes[None, :], suffix, live_head[:, None])
    if summary is not None:
        largest = tl.max(suffix, 1)
        block_fields = sequence_fields(summary, batch_head, slot, slots, SUMMARY_FIELDS, 1)
        tl.store(field(block_fields, TOTAL), total.to(tl.float32), live_head)
        tl.store(
            field(block_fields, KEY_MASS), largest + tl.log2(tl.sum(tl.exp2(suffix - largest[:, None]), 1)), live_head
        )


@triton.jit(do_not_specialize=["heads", "slots"])
def grad_gates_kernel(
    g: Gates,
    grad_g: Gates,
    plan: tl.tensor,
    rows: tl.tensor,
    tile_balance: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    TILES_PER_BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Gate t is in the logits with j < t <= i, so its gradient is the sum of BALANCE over the tokens before t."""
    await_earlier_kernels()
    batch, slot, head = own_slot(heads, slots, BLOCK_HEADS)
    block = load_block(plan, batch * heads, slot, slots)
    batch_head, live_head = (batch * heads + head)[:, None], (head < heads)[:, None]
    lanes = tl.arange(0, BLOCK)
    positions = block.number * BLOCK + lanes
    live = live_head & (positions < block.length)[None, :]

    balances = sequence_fields(tile_balance, batch_head, slot - block.number, slots, 1, TILES_PER_BLOCK).pointer
    earlier_tiles = tl.where(block.number * BLOCK < block.length, block.number * TILES_PER_BLOCK, 0)
    earlier = tl.zeros([BLOCK_HEADS, BLOCK], tl.float32)
    for first in range(0, earlier_tiles, BLOCK):
        tiles = first + lanes[None, :]
        earlier += tl.load(balances + tiles, live_head & (tiles < earlier_tiles), 0.0)

    balance = field(sequence_fields(rows, batch_head, slot, slots, ROW_FIELDS, BLOCK), BALANCE)
    previous = tl.load(balance + lanes[None, :] - 1, live & (lanes > 0)[None, :], 0.0)
    gradient = tl.sum(earlier, 1)[:, None] + tl.cumsum(previous, 1)
    gates = tl.load(gate_pointers(g, batch, head, block.origin + positions), live, 0.0).to(tl.float32)
    gradient = tl.where(gates < GATE_FLOOR, 0.0, gradient)
    tl.store(gate_pointers(grad_g, batch, head, block.origin + positions), gradient, live)
