"""Measures the error that the output's rounding leaves in delta. `_common/cancellation.py` says when that matters.

The other kernels subtract `grad_lse` from delta, so the correction goes into a copy of that, and they need no change.
One program owns one tile of queries of one head.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E, LogitOptions, logits_gradient, pair_logits, through_dropout
from ..._common.attention.matmuls import row_products
from ..._common.attention.pairs import Pairs, load_bias
from ..._common.attention.tiles import View, head_of, load_rows
from .pattern import Pattern, real_keys, sees
from .row_data import takes_part
from .tile_lists import Mask
from .walk import SCANNED_TOKENS, UNSPECIALIZED, any_tile, survey_mask, walk_keys


@triton.jit(do_not_specialize=UNSPECIALIZED)
def correct_delta_kernel(
    q: View,
    grad_out: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    grad_lse: tl.tensor | None,
    corrected_grad_lse: tl.tensor,
    key_lists: tl.tensor | None,
    listed: tl.tensor,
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
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    pattern = Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    STEP: tl.constexpr = CONFIG.block_keys
    batch_head, start = tl.program_id(0) % batch_heads, tl.program_id(0) // batch_heads * CONFIG.block_queries
    batch, head, rows = batch_head // heads, batch_head % heads, start + tl.arange(0, CONFIG.block_queries)
    offsets = (batch.to(tl.int64) * queries + rows) * heads + head
    row_lse = tl.load(lse + offsets, rows < queries, float("-inf"))
    live = takes_part(row_lse, CONFIG)
    minus_lse = tl.where(live, row_lse * -LOG2_E, float("-inf"))
    query_tile = load_rows(head_of(q, batch, head, 0, CONFIG), start, live, CONFIG.key_size, CONFIG.key_width)
    grads = load_rows(head_of(grad_out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    outputs = load_rows(head_of(out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    survey = survey_mask(key_mask, listed, batch, keys, tl.arange(0, SCANNED_TOKENS), STEP)
    wanted = tl.max(live.to(tl.int32)) != 0
    walk = walk_keys(key_lists, survey, pattern, rows, live, start, start + CONFIG.block_queries - 1, wanted, CONFIG)
    k_head, v_head = head_of(k, batch, head // group, 0, CONFIG), head_of(v, batch, head // group, 0, CONFIG)

    # With the exact delta, a row of dS would add up to zero. A sink counts as a key whose dP is zero.
    error = tl.full([CONFIG.block_queries], 0, tl.float32)
    if logit_options.sinks is not None:
        sink = tl.load(logit_options.sinks + head).to(tl.float32) * LOG2_E
        error -= tl.exp2(tl.minimum(sink + minus_lse, 0.0)) * delta
    for index in range(walk.masked_tiles + walk.whole_tiles):
        position = any_tile(key_lists, walk, index) * STEP
        columns = position + tl.arange(0, STEP)
        present = real_keys(pattern, key_mask, batch, columns)
        key_tile = load_rows(k_head, position, present, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, present, CONFIG.value_size, CONFIG.value_width)
        pairs = Pairs(batch, head, rows[:, None], columns[None, :])
        scores, bias = row_products(query_tile, key_tile, CONFIG), load_bias(logit_options.bias, pairs, CONFIG)
        weights = tl.exp2(pair_logits(scores, logit_options, bias, minus_lse[:, None]))
        grad_weights = through_dropout(row_products(grads, values, CONFIG), logit_options, pairs)
        grad_logits = logits_gradient(weights, grad_weights, delta[:, None])
        error += tl.sum(tl.where(present[None, :] & sees(pattern, pairs), grad_logits, 0.0), 1)

    given = 0.0 if grad_lse is None else tl.load(grad_lse + offsets, live, 0.0)
    tl.store(corrected_grad_lse + offsets, tl.where(live, given - error, 0.0), rows < queries)
