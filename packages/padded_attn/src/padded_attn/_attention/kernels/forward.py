"""out[i] = sum over the visible j of softmax_j(scale q[i].k[j]) v[j]

One program owns one tile of queries of one head. It visits the whole key tiles without a mask, then those that need
one. A hidden token is never read. With several `splits` it takes a share of the tiles, and writes to its own batch row
of a larger output for `merge.py`.

Launch it without `enable_fp_fusion`. Fused into the subtraction of the maximum, the product that gave the maximum would
leave its rounding error behind, which for huge logits overflows the exponential.
"""

import triton
import triton.language as tl

from ..._common.attention.tiles import LOG2_E, NO_LOGIT, assign_work, head_of, load_rows, load_whole_tile, store_rows
from .tile_lists import is_real, masked_tile, walk_keys, whole_tile


@triton.jit
def _absorb(
    state: tl.tuple, logits: tl.tensor, v: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    out, peak, weight = state
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    rescale = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=SPEC.precision)
    return out, new_peak, weight * rescale + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "queries", "keys", "reach", "wave", "splits"])
def forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    k_descriptor: tl.tensor_descriptor | None,
    v_descriptor: tl.tensor_descriptor | None,
    lse: tl.tensor,
    split_weights: tl.tensor | None,
    query_mask: tl.tuple | None,
    key_mask: tl.tuple | None,
    key_plan: tl.tensor | None,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    wave: tl.tensor,
    splits: tl.tensor,
    SPEC: tl.constexpr,
    GROUPS_AS_QUERIES: tl.constexpr,
) -> None:
    """With GROUPS_AS_QUERIES, `lse` is laid out as `[B, heads, queries]`.

    A split stores its maximum in `lse` and its sum of weights in `split_weights`, since a huge maximum would swallow
    the logarithm of that sum.
    """
    split = tl.program_id(0) % splits
    tiles = tl.cdiv(queries, SPEC.block_queries)
    batch_head, tile = assign_work(tl.program_id(0) // splits, batch_heads, tiles, wave)
    batch, head = batch_head // heads, batch_head % heads
    start = (tiles - 1 - tile) * SPEC.block_queries
    rows = start + tl.arange(0, SPEC.block_queries)
    real = is_real(query_mask, batch, rows, queries)
    walk = walk_keys(key_mask, key_plan, batch, start, tl.max(real.to(tl.int32)) != 0, keys, reach, SPEC)
    query_tile = load_rows(head_of(q, batch, head, 0, SPEC), start, real, SPEC.key_size, SPEC.key_width)
    k_head, v_head = head_of(k, batch, head // group, 0, SPEC), head_of(v, batch, head // group, 0, SPEC)
    scale *= LOG2_E

    no_weight = tl.full([SPEC.block_queries], 0, tl.float32)
    state = (tl.full([SPEC.block_queries, SPEC.value_width], 0, tl.float32), no_weight + NO_LOGIT, no_weight)
    # Each tile's number is read a step early. Otherwise Triton would spend half of the pipeline's depth on it.
    share = tl.cdiv(walk.whole_tiles, splits)
    first = tl.minimum(split * share, walk.whole_tiles)
    number = whole_tile(key_plan, walk, first)
    for index in range(first, tl.minimum(first + share, walk.whole_tiles)):
        position = number * SPEC.block_keys
        number = whole_tile(key_plan, walk, index + 1)
        key_tile = load_whole_tile(k_head, k_descriptor, position, SPEC.block_keys, SPEC.key_size, SPEC.key_width)
        values = load_whole_tile(v_head, v_descriptor, position, SPEC.block_keys, SPEC.value_size, SPEC.value_width)
        state = _absorb(state, tl.dot(query_tile, key_tile.T, input_precision=SPEC.precision) * scale, values, SPEC)

    for index in tl.range(splits - 1 - split, walk.masked_tiles, splits, num_stages=1):
        position = masked_tile(key_plan, walk, index) * SPEC.block_keys
        columns = position + tl.arange(0, SPEC.block_keys)
        real_keys = is_real(key_mask, batch, columns, keys)
        key_tile = load_rows(k_head, position, real_keys, SPEC.key_size, SPEC.key_width)
        values = load_rows(v_head, position, real_keys, SPEC.value_size, SPEC.value_width)
        logits = tl.dot(query_tile, key_tile.T, input_precision=SPEC.precision) * scale
        visible = real_keys[None, :] & (columns[None, :] <= (rows + reach)[:, None])
        state = _absorb(state, tl.where(visible, logits, float("-inf")), values, SPEC)

    result, peak, weight = state
    sees = real & (weight != 0)
    out_batch = batch * splits + split
    offsets = out_batch.to(tl.int64) * queries * heads
    if GROUPS_AS_QUERIES:
        offsets += head * queries + rows
    else:
        offsets += rows.to(tl.int64) * heads + head
    if split_weights is None:
        tl.store(lse + offsets, tl.where(sees, (peak + tl.log2(weight)) * (1 / LOG2_E), float("-inf")), rows < queries)
    else:
        tl.store(lse + offsets, tl.where(sees, peak, NO_LOGIT), rows < queries)
        tl.store(split_weights + offsets, tl.where(sees, weight, 0.0), rows < queries)
    result = tl.where(sees[:, None], result * (1 / weight)[:, None], 0.0)
    store_rows(head_of(out, out_batch, head, 0, SPEC), start, rows < queries, result, SPEC.value_size)
