"""`backward_dkdv.py` for short sequences. One program owns one tile of keys of one key head. Keys lie on the rows."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits, logits_gradient
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.tiles import View, head_of, load_rows, store_rows
from .blocks import BALANCE, DELTA, LSE, ROW_FIELDS, ROW_SUM, SUM_FIELDS, UNSPECIALIZED, field, is_visible
from .short import load_extent, load_prefix, load_run, only_finite, run_fields


# A group of 1 is worth a kernel without the loop over it.
@triton.jit(do_not_specialize=[name for name in UNSPECIALIZED if name != "group"])
def short_backward_dkdv_kernel(
    k: View,
    v: View,
    q: View,
    grad_out: View,
    dk: View,
    dv: View,
    all_sums: tl.tensor,
    plan: tl.tensor,
    all_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    logit_options: LogitOptions,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    STEP: tl.constexpr = CONFIG.block_queries
    key_heads = heads // group
    key_head, start = tl.program_id(0) % key_heads, tl.program_id(0) // key_heads * CONFIG.block_keys
    run = load_run(plan, start, slots, CONFIG.block_keys)
    if run.first >= run.stop:
        return
    first_sums = run_fields(all_sums, key_head * group, run, slots, SUM_FIELDS)
    columns = start + tl.arange(0, CONFIG.block_keys)
    own = (columns >= run.first) & (columns < run.stop)
    last, extent = load_extent(first_sums, run.stop - 1), load_extent(first_sums, columns, own)
    keys = load_rows(head_of(k, 0, key_head, 0, CONFIG), start, own, CONFIG.key_size, CONFIG.key_width)
    values = load_rows(head_of(v, 0, key_head, 0, CONFIG), start, own, CONFIG.value_size, CONFIG.value_width)
    query_stop = run.stop - 1 + tl.minimum(last.length - last.position, window)
    reach = tl.where(extent.real, tl.minimum(extent.length - extent.position, window), 0)

    key_result = tl.full([CONFIG.block_keys, CONFIG.key_width], 0, tl.float32)
    value_result = tl.full([CONFIG.block_keys, CONFIG.value_width], 0, tl.float32)
    for member in range(group):
        head = key_head * group + member
        q_head, grad_head = head_of(q, 0, head, 0, CONFIG), head_of(grad_out, 0, head, 0, CONFIG)
        sums = run_fields(all_sums, head, run, slots, SUM_FIELDS)
        row_data = run_fields(all_rows, head, run, slots, ROW_FIELDS)
        high, low = load_prefix(sums, columns, own)
        row_sum = tl.load(field(row_data, ROW_SUM) + columns, own, 0.0)
        column_sum = tl.full([CONFIG.block_keys], 0, tl.float32)
        for position in range(run.first // STEP * STEP, query_stop, STEP):
            rows = position + tl.arange(0, STEP)
            needed = (rows >= run.first) & (rows < query_stop)
            queries = load_rows(q_head, position, needed, CONFIG.key_size, CONFIG.key_width)
            grads = only_finite(load_rows(grad_head, position, needed, CONFIG.value_size, CONFIG.value_width))
            prefix, prefix_low = load_prefix(sums, rows, needed)
            delta = tl.load(field(row_data, DELTA) + rows, needed, 0.0)
            lse = tl.load(field(sums, LSE) + rows, needed, 0.0) + delta * 0  # NaN if `grads` were not finite.
            decay = (prefix[None, :] - high[:, None]) + (prefix_low[None, :] - low[:, None])
            logits = form_logits(row_products(keys, queries, CONFIG), logit_options, decay)
            visible = is_visible(rows[None, :], columns[:, None], reach[:, None])
            weights = tl.where(visible, tl.exp2(logits - lse[None, :]), 0.0)
            value_result = add_product(value_result, weights, grads, CONFIG)
            grad_logits = logits_gradient(weights, row_products(values, grads, CONFIG), delta[None, :])
            grad_logits = tl.where(visible, grad_logits, 0.0)
            key_result = add_product(key_result, grad_logits, only_finite(queries), CONFIG)
            column_sum += tl.sum(grad_logits, 1)
        tl.store(field(row_data, BALANCE) + columns, column_sum - row_sum, own)

    key_result *= logit_options.scale
    store_rows(head_of(dk, 0, key_head, 0, CONFIG), start, own, key_result, CONFIG.key_size)
    store_rows(head_of(dv, 0, key_head, 0, CONFIG), start, own, value_result, CONFIG.value_size)
