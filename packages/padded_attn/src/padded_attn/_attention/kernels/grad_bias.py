"""The bias's gradient is dS, summed over the axes along which the bias is broadcast.

One program owns one tile of the bias, and adds up its *members* in order: the batch rows, heads and tiles of pairs
that share it. With several `splits` it takes a share of them. It recomputes dS from the `row_data`, so the other
kernels pay nothing.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, logits_gradient, pair_logits, through_dropout
from ..._common.attention.matmuls import row_products
from ..._common.attention.pairs import Pairs, load_bias
from ..._common.attention.splits import share_of
from ..._common.attention.tiles import View, head_of, load_rows
from .pattern import Pattern, real_keys, sees
from .row_data import BIAS, DELTA, row_field
from .tile_lists import Mask
from .walk import UNSPECIALIZED


@triton.jit
def _take_axis(own: tl.tensor, member: tl.tensor, size: tl.tensor, shared: tl.tensor) -> tl.tuple:
    """The index along an axis, and what is left of the two numbers. It comes from `member` if the axis is `shared`."""
    index = tl.where(shared, member, own) % size
    return index.to(tl.int32), tl.where(shared, own, own // size), tl.where(shared, member // size, member)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "bias_batch", "bias_heads", "members"])
def grad_bias_kernel(
    q: View,
    grad_out: View,
    k: View,
    v: View,
    sums: tl.tensor,
    bias_batch: tl.tensor,
    bias_heads: tl.tensor,
    members: tl.tensor,
    splits: tl.tensor,
    row_data: tl.tensor,
    row_length: tl.tensor,
    key_mask: Mask | None,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal_offset: tl.tensor,
    window: tl.tensor | None,
    query_segments: tl.tensor | None,
    key_segments: tl.tensor | None,
    logit_options: LogitOptions,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """`sums` is `[splits, bias_batch, bias_heads, queries, keys]`, where an axis that is summed has size 1."""
    await_earlier_kernels()
    pattern = Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    query_tiles, key_tiles = tl.cdiv(queries, CONFIG.block_queries), tl.cdiv(keys, CONFIG.block_keys)
    own_query_tiles, own_key_tiles = 1 if SUM_QUERIES else query_tiles, 1 if SUM_KEYS else key_tiles
    matrix = tl.program_id(0) // own_key_tiles // own_query_tiles
    first_member, own_members = share_of(members, matrix // bias_heads // bias_batch, splits)

    total = tl.full([CONFIG.block_queries, CONFIG.block_keys], 0, tl.float32)
    for number in range(first_member, first_member + own_members):
        key_tile, own, member = _take_axis(tl.program_id(0), number, key_tiles, SUM_KEYS)
        query_tile, own, member = _take_axis(own, member, query_tiles, SUM_QUERIES)
        head, own, member = _take_axis(own, member, heads, bias_heads == 1)
        batch, own, member = _take_axis(own, member, batch_heads // heads, bias_batch == 1)
        start, position = query_tile * CONFIG.block_queries, key_tile * CONFIG.block_keys
        rows, columns = start + tl.arange(0, CONFIG.block_queries), position + tl.arange(0, CONFIG.block_keys)
        bias = tl.load(row_field(row_data, batch * heads + head, row_length, BIAS) + rows)
        live, present = bias != float("-inf"), real_keys(pattern, key_mask, batch, columns)
        pairs = Pairs(batch, head, rows[:, None], columns[None, :])
        visible = live[:, None] & present[None, :] & sees(pattern, pairs)
        if tl.max(visible.to(tl.int32)) != 0:
            k_head, v_head = head_of(k, batch, head // group, 0, CONFIG), head_of(v, batch, head // group, 0, CONFIG)
            scores = row_products(
                load_rows(head_of(q, batch, head, 0, CONFIG), start, live, CONFIG.key_size, CONFIG.key_width),
                load_rows(k_head, position, present, CONFIG.key_size, CONFIG.key_width),
                CONFIG,
            )
            grad_kept = row_products(
                load_rows(
                    head_of(grad_out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width
                ),
                load_rows(v_head, position, present, CONFIG.value_size, CONFIG.value_width),
                CONFIG,
            )
            weights = tl.exp2(
                pair_logits(scores, logit_options, load_bias(logit_options.bias, pairs, CONFIG), bias[:, None])
            )
            delta = tl.load(row_field(row_data, batch * heads + head, row_length, DELTA) + rows)
            grad_logits = logits_gradient(weights, through_dropout(grad_kept, logit_options, pairs), delta[:, None])
            total += tl.where(visible, grad_logits, 0.0)

    if SUM_QUERIES:
        total, queries = tl.sum(total, 0, keep_dims=True), 1
    if SUM_KEYS:
        total, keys = tl.sum(total, 1, keep_dims=True), 1
    own_rows = tl.program_id(0) // own_key_tiles % own_query_tiles * CONFIG.block_queries + tl.arange(0, total.shape[0])
    own_columns = tl.program_id(0) % own_key_tiles * CONFIG.block_keys + tl.arange(0, total.shape[1])
    offsets = (matrix.to(tl.int64) * queries + own_rows[:, None]) * keys + own_columns[None, :]
    tl.store(sums + offsets, total, (own_rows < queries)[:, None] & (own_columns < keys)[None, :])
