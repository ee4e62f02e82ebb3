"""out = sum over j of softmax_j(scale q.k[j] + g[j+1] + ... + g[newest]) v[j]

Keys and splits are numbered backwards from the newest key, so that a key's gate sum is a plain running sum. Nothing is
subtracted: the error does not grow with the length, and a gate of -inf needs no care. A split sums only its own gates,
and `combine.py` carries their total over to the older splits. All logarithms are to base 2.
"""

import triton
import triton.language as tl

from ..._common.attention.logits import LOG2_E, LogitOptions, form_logits
from ..._common.attention.matmuls import row_products
from ..._common.attention.softmax import add_tile, start_softmax
from ..._common.attention.splits import Partials, store_split
from ..._common.attention.tiles import Head, View, head_of, load_rows
from .schedule import UNSPECIALIZED, Positions, assign_slots, pick


@triton.jit
def _backwards(head: Head) -> Head:
    return Head(head.pointer, -head.token_stride, head.feature_stride, head.batch, head.head, head.origin)


@triton.jit
def _load_gates(
    newest: tl.tensor, stride: tl.tensor, live_head: tl.tensor, ages: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """The gate that follows each key, `[head, age]`. The newest key has none."""
    live = live_head[:, None] & ((ages > 0) & (ages < stop))[None, :]
    return tl.load(newest[:, None] - (ages - 1).to(tl.int64)[None, :] * stride, live, 0.0)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "group"])
def decode_kernel(
    q: View,
    k: View,
    v: View,
    g: View,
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
    group: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> None:
    """One program owns one split, for a block of the query heads that share a key head. `q` is `[B, HQ, 1, K]`."""
    ROWS: tl.constexpr = CONFIG.block_queries
    STEP: tl.constexpr = CONFIG.block_keys
    # Heads vary fastest, so that programs that run together read neighbouring memory and share the gates' sectors.
    blocks_per_group = tl.cdiv(group, ROWS)
    head_blocks = heads // group * blocks_per_group
    head_block, block_slot = tl.program_id(0) % head_blocks, tl.program_id(0) // head_blocks
    request_block, slot = block_slot // slots, block_slot % slots
    assigned = assign_slots(cache_seqlens, seq_start, request_block, batch, capacity, window, spare_slots, shortest)
    own = pick(assigned, (assigned.first_slot <= slot) & (slot < assigned.first_slot + assigned.count))
    if own.count == 0:
        return
    tiles, number = tl.cdiv(own.length, STEP).to(tl.int64), slot - own.first_slot
    start = (tiles * number // own.count).to(tl.int32) * STEP
    stop = tl.minimum(tiles * (number + 1) // own.count * STEP, own.length).to(tl.int32)

    key_head, first_row = head_block // blocks_per_group, head_block % blocks_per_group * ROWS
    rows = first_row + tl.arange(0, ROWS)
    head, live_head = key_head * group + rows, rows < group
    newest = own.stop - 1
    q_rows = head_of(q, own.request, 0, key_head * group, CONFIG)
    queries = load_rows(q_rows, first_row, live_head, CONFIG.key_size, CONFIG.key_width)
    k_rows = _backwards(head_of(k, own.request, key_head, newest, CONFIG))
    v_rows = _backwards(head_of(v, own.request, key_head, newest, CONFIG))
    newest_gates = g.pointer + own.request.to(tl.int64) * g.batch_stride + newest.to(tl.int64) * g.token_stride
    newest_gates += head.to(tl.int64) * g.head_stride

    state = start_softmax(ROWS, CONFIG.value_width)
    passed = tl.full([ROWS], 0, tl.float32)
    next_gates = _load_gates(newest_gates, g.token_stride, live_head, start + tl.arange(0, STEP), stop)
    for first in range(start, stop, STEP):
        ages = first + tl.arange(0, STEP)
        # Triton's pipeliner passes over loads as narrow as these, so they are fetched a step ahead by hand.
        gates = next_gates.to(tl.float32) * LOG2_E
        next_gates = _load_gates(newest_gates, g.token_stride, live_head, ages + STEP, stop)
        decay = passed[:, None] + tl.cumsum(gates, 1)
        passed += tl.sum(gates, 1)

        keys = load_rows(k_rows, first, ages < stop, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_rows, first, ages < stop, CONFIG.value_size, CONFIG.value_width)
        logits = form_logits(row_products(queries, keys, CONFIG), logit_options, decay)
        state = add_tile(state, tl.where((ages < stop)[None, :], logits, float("-inf")), values, CONFIG)

    store_split(partials, (request_block.to(tl.int64) * heads + head) * slots + slot, live_head, state, passed)
