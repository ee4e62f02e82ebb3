"""`gates.py` for short sequences. One program owns one cell of BLOCK_HEADS heads."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from .blocks import (
    BALANCE,
    BLOCK,
    EXTENT,
    PREFIX,
    PREFIX_LOW,
    ROW_FIELDS,
    SHORT_FIRST,
    SHORT_OFFSET,
    SHORT_STOP,
    SUM_FIELDS,
    field,
    plan_entry,
)
from .gates import GATE_FLOOR, Gates, gate_pointers, load_gates, own_slot
from .segments import CELL_FIELDS, EARLIER_TOKENS, FIRST_SHORT, STOP_SHORT, count_long_slots
from .short import LONGEST_SHORT, Run, load_extent, load_run, run_fields, unpack_extent


@triton.jit
def _add_unless_restarted(
    left: tl.tensor, left_restarts: tl.tensor, right: tl.tensor, right_restarts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(right_restarts != 0, right, left + right), left_restarts | right_restarts


@triton.jit
def _earlier_tokens(start: tl.tensor, positions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tokens before a cell, and which of them follow the first token of the sequence that runs on into it."""
    tl.static_assert(LONGEST_SHORT <= 2 * BLOCK, "a sequence must start within two cells")
    back = 1 + tl.arange(0, 2 * BLOCK)
    return start - back, back < tl.sum(tl.where(tl.arange(0, BLOCK) == 0, positions, 0))


@triton.jit
def _running_sums(terms: tl.tensor, earlier_terms: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Along the cell, starting anew with each sequence."""
    restarts = tl.broadcast_to((positions == 0).to(tl.int32)[None, :], terms.shape)
    sums, restarted = tl.associative_scan((terms, restarts), 1, _add_unless_restarted)
    return tl.where(restarted != 0, sums, sums + tl.sum(earlier_terms, 1)[:, None])


@triton.jit(do_not_specialize=["keys", "heads", "slots"])
def short_sum_gates_kernel(
    g: Gates,
    cells: tl.tensor,
    extents: tl.tensor,
    all_sums: tl.tensor,
    plan: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Also copies what the backward pass needs of `cells` and `extents` into the workspace."""
    await_earlier_kernels()
    batch, cell, head = own_slot(heads, tl.cdiv(keys, BLOCK), BLOCK_HEADS)
    surveyed = cells + cell * CELL_FIELDS
    offset = count_long_slots(cells, keys) * BLOCK - tl.load(surveyed + EARLIER_TOKENS)
    run = Run(tl.load(surveyed + FIRST_SHORT), tl.load(surveyed + STOP_SHORT), offset)
    if run.first >= run.stop:
        return
    entry = plan_entry(plan, head, cell, slots)
    tl.store(entry + SHORT_FIRST, run.first, head == 0)
    tl.store(entry + SHORT_STOP, run.stop, head == 0)
    tl.store(entry + SHORT_OFFSET, run.offset, head == 0)

    tokens = cell * BLOCK + tl.arange(0, BLOCK)
    live, live_head = (tokens >= run.first) & (tokens < run.stop), (head < heads)[:, None]
    packed = tl.load(extents + tokens, live, 0.0)
    extent = unpack_extent(packed)
    positions = tl.where(extent.real, extent.position, 0)
    earlier, continued = _earlier_tokens(cell * BLOCK, positions)
    prefix = _running_sums(
        load_gates(g, batch, head, tokens, live_head & (positions > 0)[None, :]),
        load_gates(g, batch, head, earlier, live_head & continued[None, :]),
        positions,
    )

    sums, stored = run_fields(all_sums, head[:, None], run, slots, SUM_FIELDS), live_head & live[None, :]
    high = prefix.to(tl.float32)
    tl.store(field(sums, PREFIX) + tokens[None, :], high, stored)
    tl.store(field(sums, PREFIX_LOW) + tokens[None, :], (prefix - high).to(tl.float32), stored)
    tl.store(field(sums, EXTENT) + tokens[None, :], packed[None, :], stored)


@triton.jit(do_not_specialize=["keys", "heads", "slots"])
def short_grad_gates_kernel(
    g: Gates,
    grad_g: Gates,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    await_earlier_kernels()
    batch, cell, head = own_slot(heads, tl.cdiv(keys, BLOCK), BLOCK_HEADS)
    run = load_run(plan, cell * BLOCK, slots, BLOCK)
    if run.first >= run.stop:
        return
    tokens = cell * BLOCK + tl.arange(0, BLOCK)
    live, live_head = (tokens >= run.first) & (tokens < run.stop), (head < heads)[:, None]
    positions = load_extent(run_fields(all_sums, tl.zeros_like(cell), run, slots, SUM_FIELDS), tokens, live).position
    earlier, continued = _earlier_tokens(cell * BLOCK, positions)
    previous_balance = field(run_fields(all_rows, head[:, None], run, slots, ROW_FIELDS), BALANCE) - 1
    gradient = _running_sums(
        tl.load(previous_balance + tokens[None, :], live_head & (positions > 0)[None, :], 0.0),
        tl.load(previous_balance + earlier[None, :], live_head & continued[None, :], 0.0),
        positions,
    )
    stored = live_head & live[None, :]
    gates = tl.load(gate_pointers(g, batch, head, tokens), stored, 0.0).to(tl.float32)
    tl.store(gate_pointers(grad_g, batch, head, tokens), tl.where(gates < GATE_FLOOR, 0.0, gradient), stored)
