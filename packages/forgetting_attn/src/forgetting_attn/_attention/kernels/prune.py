"""Finds the key blocks that a query block may skip. The repository's docs/attention.md proves the bound.

The weight of key block J in any row of query block I is at most 2 to the power of

    QUERY_NORM[I] KEY_NORM[J] + QUERY_SLACK[I] + (totals of the blocks in between) + KEY_MASS[J]

The block d blocks back may be skipped if that is below tol / (d (d + 1)), since those shares sum to less than tol.
One program owns one slot of one head.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.tiles import View, head_of, load_rows
from .blocks import (
    BLOCK,
    FIRST_KEY_BLOCK,
    KEY_MASS,
    KEY_NORM,
    LAST_QUERY_BLOCK,
    PREFIX,
    QUERY_NORM,
    QUERY_SLACK,
    SUM_FIELDS,
    SUMMARY_FIELDS,
    TOTAL,
    UNSPECIALIZED,
    field,
    load_block,
    plan_entry,
    sequence_fields,
)

CHUNK = tl.constexpr(128)
ROUNDING = tl.constexpr(2.0**-14)  # More than the relative error of any float32 sum here.


@triton.jit
def rounded_up(x: tl.tensor) -> tl.tensor:
    return x + ROUNDING * tl.abs(x)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    # `tl.max` would pass over a NaN, which must prevent pruning.
    return tl.max(tl.where(values == values, values, float("inf")))


@triton.jit
def _norms(rows: tl.tensor) -> tl.tensor:
    return rounded_up(tl.sqrt(tl.sum(rows * rows, 1) + 1e-35))  # The constant covers squares that underflow.


@triton.jit(do_not_specialize=UNSPECIALIZED)
def bound_logits_kernel(
    q: View,
    k: View,
    sums: tl.tensor,
    plan: tl.tensor,
    summary: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    log_tol: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    batch_head, slot = tl.program_id(0) % batch_heads, tl.program_id(0) // batch_heads
    block = load_block(plan, batch_head, slot, slots)
    start = block.number * BLOCK
    if (start >= block.length) | ~block.real:
        return
    blocks = sequence_fields(summary, batch_head, slot - block.number, slots, SUMMARY_FIELDS, 1)
    decay = tl.zeros([CHUNK], tl.float32)
    for first in range(0, tl.cdiv(block.length, BLOCK), CHUNK):
        numbers = first + tl.arange(0, CHUNK)
        decay += tl.minimum(tl.load(field(blocks, TOTAL) + numbers, numbers * BLOCK < block.length, 0.0), 0.0)

    # If the whole sequence is too short or forgets too little for anything to be skipped, save reading q and k.
    key_norm, query_norm, slack = float("inf"), float("inf"), float("inf")
    if (block.length > 2 * BLOCK) & (tl.sum(decay) < log_tol):
        batch, head = batch_head // heads, batch_head % heads
        positions = start + tl.arange(0, BLOCK)
        is_key = positions < block.length
        is_query = is_key & (block.origin + positions >= first_query)
        q_head = head_of(q, batch, head, block.origin - first_query, CONFIG)
        k_head = head_of(k, batch, head // group, block.origin, CONFIG)
        queries = load_rows(q_head, start, is_query, CONFIG.key_size, CONFIG.key_width).to(tl.float32) * (
            scale * LOG2_E
        )
        keys = load_rows(k_head, start, is_key, CONFIG.key_size, CONFIG.key_width).to(tl.float32)
        query_norms, key_norms = _norms(queries), _norms(keys)
        own_logits = tl.sum(queries * keys, 1) - ROUNDING * query_norms * key_norms
        gates = sequence_fields(sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
        slacks = rounded_up(tl.load(field(gates, PREFIX) + positions)) - own_logits
        key_norm, query_norm = _largest(key_norms), _largest(query_norms)
        slack = _largest(tl.where(is_query, slacks, -1e30))
    tl.store(field(blocks, KEY_NORM) + block.number, key_norm)
    tl.store(field(blocks, QUERY_NORM) + block.number, query_norm)
    tl.store(field(blocks, QUERY_SLACK) + block.number, slack)


@triton.jit(do_not_specialize=["slots", "window"])
def prune_kernel(plan: tl.tensor, summary: tl.tensor, slots: tl.tensor, window: tl.tensor, log_tol: tl.tensor) -> None:
    await_earlier_kernels()
    batch_head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    block = load_block(plan, batch_head, slot, slots)
    if (block.number * BLOCK >= block.length) | ~block.real:
        return
    own = sequence_fields(summary, batch_head, slot, slots, SUMMARY_FIELDS, 1)
    query_norm, slack = tl.load(field(own, QUERY_NORM)), tl.load(field(own, QUERY_SLACK))
    farthest_visible = tl.minimum(block.number, tl.cdiv(window, BLOCK))
    farthest_kept = 0
    passed = 0.0
    for nearest in range(1, farthest_visible + 1, CHUNK):
        back = nearest + tl.arange(0, CHUNK)
        visible = back <= farthest_visible
        totals = rounded_up(tl.load(field(own, TOTAL) - back + 1, visible & (back > 1), 0.0))
        bound = query_norm * tl.load(field(own, KEY_NORM) - back, visible, 0.0) + slack + passed + tl.cumsum(totals, 0)
        bound += rounded_up(tl.load(field(own, KEY_MASS) - back, visible, 0.0))
        share = log_tol - tl.log2(back.to(tl.float32) * (back + 1)) - ROUNDING
        farthest_kept = tl.maximum(farthest_kept, tl.max(tl.where(visible & ~(bound < share), back, 0)))
        passed += tl.sum(totals)

    # The blocks in between keep as much, so that the kept pairs are one range along either axis. Both backward kernels
    # then cover the same pairs as the forward one, and the gate gradient's row and column sums cancel as they must.
    for nearest in range(0, farthest_kept + 1, CHUNK):
        back = nearest + tl.arange(0, CHUNK)
        entries = plan_entry(plan, batch_head, slot - back, slots)
        tl.atomic_min(entries + FIRST_KEY_BLOCK, block.number - farthest_kept, back <= farthest_kept, sem="relaxed")
        tl.atomic_max(entries + LAST_QUERY_BLOCK, block.number, back <= farthest_kept, sem="relaxed")
