"""out = sum over j of softmax_j(scale q.k[j] + g[j+1] + ... + g[newest]) v[j]

Keys and splits are numbered backwards from the newest key, so that a key's gate sum is a plain running sum. Nothing is
subtracted: the error does not grow with the length, and a gate of -inf needs no care. A split sums only its own gates,
and `combine_kernel` adds the totals of the newer splits. All logarithms are to base 2.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, NO_LOGIT, Head, head_of, load_rows
from .schedule import COHORT, deal_slots, pick

# statistics[cohort, head, slot, field]
STATISTICS = tl.constexpr(3)
PEAK = tl.constexpr(0)  # The largest logit.
WEIGHT = tl.constexpr(1)  # The sum of 2 ** (logit - PEAK).
TOTAL = tl.constexpr(2)  # Of the gates.

_SIZES = ["batch", "capacity", "window", "spare_slots", "shortest", "slots", "heads"]


@triton.jit
def _backwards(head: Head) -> Head:
    return Head(head.pointer, -head.stride_token, head.stride_feature, head.batch, head.head, head.origin)


@triton.jit
def _load_gates(
    newest: tl.tensor, stride: tl.tensor, live_head: tl.tensor, ages: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """The gate that follows each key, `[head, age]`. The newest key has none."""
    live = live_head[:, None] & ((ages > 0) & (ages < stop))[None, :]
    return tl.load(newest[:, None] - (ages - 1).to(tl.int64)[None, :] * stride, live, 0.0)


@triton.jit(do_not_specialize=[*_SIZES, "group"])
def split_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    partials: tl.tensor,
    statistics: tl.tensor,
    cache_seqlens: tl.tuple,
    seq_start: tl.tuple | None,
    batch: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    spare_slots: tl.tensor,
    shortest: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One program owns one split, for a block of the query heads that share a key head. `q` is `[B, HQ, 1, K]`."""
    ROWS: tl.constexpr = SPEC.block_queries
    STEP: tl.constexpr = SPEC.block_keys
    # Heads vary fastest, so that programs that run together read neighbouring memory and share the gates' sectors.
    blocks_per_group = tl.cdiv(group, ROWS)
    head_blocks = heads // group * blocks_per_group
    head_block, cohort_slot = tl.program_id(0) % head_blocks, tl.program_id(0) // head_blocks
    cohort, slot = cohort_slot // slots, cohort_slot % slots
    dealt = deal_slots(cache_seqlens, seq_start, cohort, batch, capacity, window, spare_slots, shortest)
    own = pick(dealt, (dealt.first_slot <= slot) & (slot < dealt.first_slot + dealt.count))
    if own.count == 0:
        return
    tiles, number = tl.cdiv(own.length, STEP).to(tl.int64), slot - own.first_slot
    start = (tiles * number // own.count).to(tl.int32) * STEP
    stop = tl.minimum(tiles * (number + 1) // own.count * STEP, own.length).to(tl.int32)

    key_head, first_row = head_block // blocks_per_group, head_block % blocks_per_group * ROWS
    rows = first_row + tl.arange(0, ROWS)
    head, live_head = key_head * group + rows, rows < group
    newest = own.stop - 1
    q_rows = head_of(q, own.request, 0, key_head * group, SPEC)
    queries = load_rows(q_rows, first_row, live_head, SPEC.key_size, SPEC.key_width)
    k_rows = _backwards(head_of(k, own.request, key_head, newest, SPEC))
    v_rows = _backwards(head_of(v, own.request, key_head, newest, SPEC))
    newest_gates = g[0] + own.request.to(tl.int64) * g[1][0] + newest.to(tl.int64) * g[1][1]
    newest_gates += head.to(tl.int64) * g[1][2]

    result = tl.full([ROWS, SPEC.value_width], 0, tl.float32)
    peak = tl.full([ROWS], NO_LOGIT, tl.float32)
    weight = tl.full([ROWS], 0, tl.float32)
    passed = tl.full([ROWS], 0, tl.float32)
    next_gates = _load_gates(newest_gates, g[1][1], live_head, start + tl.arange(0, STEP), stop)
    for first in range(start, stop, STEP):
        ages = first + tl.arange(0, STEP)
        # Triton's pipeliner passes over loads as narrow as these, so they are fetched a step ahead by hand.
        gates = next_gates.to(tl.float32) * LOG2_E
        next_gates = _load_gates(newest_gates, g[1][1], live_head, ages + STEP, stop)
        decay = passed[:, None] + tl.cumsum(gates, 1)
        passed += tl.sum(gates, 1)

        keys = load_rows(k_rows, first, ages < stop, SPEC.key_size, SPEC.key_width)
        values = load_rows(v_rows, first, ages < stop, SPEC.value_size, SPEC.value_width)
        logits = tl.dot(queries, keys.T, input_precision=SPEC.precision) * (scale * LOG2_E) + decay
        logits = tl.where((ages < stop)[None, :], logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        result = tl.dot(weights.to(values.dtype), values, result * rescale[:, None], input_precision=SPEC.precision)
        peak, weight = new_peak, weight * rescale + tl.sum(weights, 1)

    entry = (cohort.to(tl.int64) * heads + head) * slots + slot
    features = tl.arange(0, SPEC.value_width)
    tl.store(partials + entry[:, None] * SPEC.value_width + features[None, :], result, live_head[:, None])
    tl.store(statistics + entry * STATISTICS + PEAK, peak, live_head)
    tl.store(statistics + entry * STATISTICS + WEIGHT, weight, live_head)
    tl.store(statistics + entry * STATISTICS + TOTAL, passed, live_head)


@triton.jit(do_not_specialize=_SIZES)
def combine_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    cache_seqlens: tl.tuple,
    seq_start: tl.tuple | None,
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
    cohort = request // COHORT
    dealt = deal_slots(cache_seqlens, seq_start, cohort, batch, capacity, window, spare_slots, shortest)
    own = pick(dealt, dealt.request == request)
    first_entry = (cohort.to(tl.int64) * heads + head) * slots + own.first_slot

    result = tl.full([BLOCK_FEATURES], 0, tl.float32)
    peak = tl.full([], NO_LOGIT, tl.float32)
    weight = tl.full([], 0, tl.float32)
    passed = tl.full([], 0, tl.float32)
    for first in range(0, own.count, BLOCK_SPLITS):
        numbers = first + tl.arange(0, BLOCK_SPLITS)
        entry, live = first_entry + numbers, numbers < own.count
        parts = tl.load(partials + entry[:, None] * WIDTH + features[None, :], live[:, None], 0.0)
        newer_totals = tl.load(statistics + (entry - 1) * STATISTICS + TOTAL, live & (numbers > 0), 0.0)
        peaks = tl.load(statistics + entry * STATISTICS + PEAK, live, float("-inf"))
        weights = tl.load(statistics + entry * STATISTICS + WEIGHT, live, 0.0)
        peaks += passed + tl.cumsum(newer_totals, 0)
        passed += tl.sum(newer_totals, 0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        shares, rescale = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
        result = result * rescale + tl.sum(parts * shares[:, None], 0)
        peak, weight = new_peak, weight * rescale + tl.sum(weights * shares, 0)

    result /= tl.where(own.count > 0, weight, 1.0)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + features, result, features < SIZE)
