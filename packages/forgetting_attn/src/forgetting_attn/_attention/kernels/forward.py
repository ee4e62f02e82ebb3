"""out[i] = sum over j of softmax_j(scale q[i].k[j] + g[j+1] + ... + g[i]) v[j]

One program owns one tile of queries of one head. It walks the key tiles backwards from the diagonal block, adding up
the gates as it goes, and ends with the tiles that need a mask.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import (
    LOG2_E,
    NO_LOGIT,
    SAFE_WEIGHT,
    Head,
    assign_work,
    head_of,
    load_rows,
    load_whole_tile,
    output_divisor,
    store_rows,
)
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    SUFFIX,
    SUM_FIELDS,
    Fields,
    field,
    key_range,
    load_block,
    masked_tile_key_terms,
    masked_tile_start,
    sequence_fields,
    total_if_block_starts,
)


@triton.jit
def _absorb(
    state: tl.tuple, logits: tl.tensor, shift: tl.tensor, v: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax over `logits + shift`."""
    out, peak, weight = state
    tile_peak = tl.max(logits, 1)
    new_peak = tl.maximum(peak, tile_peak + shift)
    # Not `new_peak - shift`, whose rounding under a huge shift could put an exponent above zero.
    weights = tl.exp2(logits - tl.maximum(peak - shift, tile_peak)[:, None])
    rescale = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=SPEC.precision)
    return out, new_peak, weight * rescale + tl.sum(weights, 1)


@triton.jit
def _whole_tiles(
    state: tl.tuple,
    q: tl.tensor,
    k: Head,
    v: Head,
    k_descriptor: tl.tensor_descriptor | None,
    v_descriptor: tl.tensor_descriptor | None,
    sums: Fields,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    SPEC: tl.constexpr,
    ONLINE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Keys from `stop` back to `start`, with logits that lack each row's PREFIX.

    Also returns the gates passed and, unless ONLINE, each row's largest weight.
    """
    out, peak, weight = state
    between, largest = 0.0, tl.zeros_like(weight)
    for index in range((stop - start) // SPEC.block_keys):
        position = stop - (index + 1) * SPEC.block_keys
        keys = load_whole_tile(k, k_descriptor, position, SPEC.block_keys, SPEC.key_size, SPEC.key_width)
        values = load_whole_tile(v, v_descriptor, position, SPEC.block_keys, SPEC.value_size, SPEC.value_width)
        suffix = tl.load(field(sums, SUFFIX) + position + tl.arange(0, SPEC.block_keys))
        total = total_if_block_starts(sums, position)
        scores = tl.dot(q, keys.T, input_precision=SPEC.precision)
        if ONLINE:
            out, peak, weight = _absorb((out, peak, weight), scores * scale + suffix[None, :], between, values, SPEC)
        else:
            weights = tl.exp2(scores * scale + (suffix + between)[None, :])
            weight += tl.sum(weights, 1)
            largest = tl.maximum(largest, tl.max(weights, 1))
            out = tl.dot(weights.to(values.dtype), values, out)
        between += total
    return (out, peak, weight), between, largest


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "slots", "first_query", "window", "wave"])
def forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    k_descriptor: tl.tensor_descriptor | None,
    v_descriptor: tl.tensor_descriptor | None,
    all_sums: tl.tensor,
    plan: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    wave: tl.tensor,
    SPEC: tl.constexpr,
    OPTIMISTIC: tl.constexpr,
) -> None:
    tiles = (slots - first_query // BLOCK) * (BLOCK // SPEC.block_queries)
    batch_head, tile = assign_work(tl.program_id(0), batch_heads, tiles, wave)
    slot_position = slots * BLOCK - (tile + 1) * SPEC.block_queries
    slot = slot_position // BLOCK
    block = load_block(plan, batch_head, slot, slots)
    if block.number * BLOCK >= block.length:
        return
    batch, head = batch_head // heads, batch_head % heads
    q_head = head_of(q, batch, head, block.origin - first_query, SPEC)
    k_head = head_of(k, batch, head // group, block.origin, SPEC)
    v_head = head_of(v, batch, head // group, block.origin, SPEC)
    sums = sequence_fields(all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
    start = block.number * BLOCK + slot_position % BLOCK
    rows = start + tl.arange(0, SPEC.block_queries)
    in_q = (rows < block.length) & (block.origin + rows >= first_query)
    queries = load_rows(q_head, start, in_q & block.real, SPEC.key_size, SPEC.key_width)
    keys = key_range(block, start, first_query, window, SPEC)
    scale *= LOG2_E

    no_weight = tl.full([SPEC.block_queries], 0, tl.float32)
    state = (tl.full([SPEC.block_queries, SPEC.value_width], 0, tl.float32), no_weight + NO_LOGIT, no_weight)
    online_start = keys.whole_start
    between = 0.0
    if OPTIMISTIC:
        # bf16 weights have float32's range, so they need no running maximum unless the logits are extreme. The sum of
        # the weights shows afterwards whether they were.
        state, between, largest = _whole_tiles(
            state,
            queries,
            k_head,
            v_head,
            k_descriptor,
            v_descriptor,
            sums,
            keys.whole_start,
            keys.diagonal_start,
            scale,
            SPEC,
            False,
        )
        result, _, weight = state
        safe = tl.min(((weight > 1 / SAFE_WEIGHT) & (weight < SAFE_WEIGHT)).to(tl.int32)) == 1
        result = tl.where(safe, result * (1 / output_divisor(weight, largest))[:, None], 0.0)
        state = (result, tl.where(safe, tl.log2(weight), NO_LOGIT), no_weight + safe.to(tl.float32))
        online_start = tl.where(safe, keys.diagonal_start, online_start)
        between = tl.where(safe, between, 0.0)
    state, passed, _largest = _whole_tiles(
        state,
        queries,
        k_head,
        v_head,
        k_descriptor,
        v_descriptor,
        sums,
        online_start,
        keys.diagonal_start,
        scale,
        SPEC,
        True,
    )
    between += passed

    prefix, prefix_low = tl.load(field(sums, PREFIX) + rows), tl.load(field(sums, PREFIX_LOW) + rows)
    result, peak, weight = state
    peak += prefix
    for index in tl.range(keys.masked_tiles, num_stages=1):
        position = masked_tile_start(keys, index, SPEC.block_keys)
        columns = position + tl.arange(0, SPEC.block_keys)
        key_tile = load_rows(k_head, position, columns < block.length, SPEC.key_size, SPEC.key_width)
        values = load_rows(v_head, position, columns < block.length, SPEC.value_size, SPEC.value_width)
        high, low = masked_tile_key_terms(sums, columns, between, position >= keys.diagonal_start)
        decay = (prefix[:, None] + high[None, :]) + (prefix_low[:, None] + low[None, :])
        logits = tl.dot(queries, key_tile.T, input_precision=SPEC.precision) * scale + decay
        visible = (columns[None, :] <= rows[:, None]) & (columns[None, :] > (rows - window)[:, None])
        result, peak, weight = _absorb(
            (result, peak, weight), tl.where(visible, logits, float("-inf")), 0.0, values, SPEC
        )
        between += total_if_block_starts(sums, position)

    tl.store(field(sums, LSE) + rows, tl.where(in_q & block.real, peak + tl.log2(weight), float("inf")))
    result *= tl.where(block.real, 1 / weight, 0.0)[:, None]
    store_rows(head_of(out, batch, head, block.origin - first_query, SPEC), start, in_q, result, SPEC.value_size)
