"""`backward_dq.py` for short sequences. One program owns one tile of queries of one head."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits, logits_gradient
from ..._common.attention.matmuls import add_product, row_products
from ..._common.attention.tiles import View, head_of, load_rows, store_rows
from .blocks import LSE, ROW_FIELDS, SUM_FIELDS, UNSPECIALIZED, field, is_visible, store_delta
from .short import (
    count_visible_keys,
    first_visible_key,
    load_extent,
    load_prefix,
    load_run,
    only_finite,
    run_fields,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def short_backward_dq_kernel(
    q: View,
    grad_out: View,
    k: View,
    v: View,
    out: View,
    dq: View,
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
    STEP: tl.constexpr = CONFIG.block_keys
    head, start = tl.program_id(0) % heads, tl.program_id(0) // heads * CONFIG.block_queries
    run = load_run(plan, start, slots, CONFIG.block_queries)
    if run.first >= run.stop:
        return
    sums = run_fields(all_sums, head, run, slots, SUM_FIELDS)
    k_head, v_head = head_of(k, 0, head // group, 0, CONFIG), head_of(v, 0, head // group, 0, CONFIG)
    rows = start + tl.arange(0, CONFIG.block_queries)
    own = (rows >= run.first) & (rows < run.stop)
    first_key = first_visible_key(sums, run.first, window)
    queries = load_rows(head_of(q, 0, head, 0, CONFIG), start, own, CONFIG.key_size, CONFIG.key_width)
    grads = load_rows(head_of(grad_out, 0, head, 0, CONFIG), start, own, CONFIG.value_size, CONFIG.value_width)
    outputs = load_rows(head_of(out, 0, head, 0, CONFIG), start, own, CONFIG.value_size, CONFIG.value_width)
    prefix, prefix_low = load_prefix(sums, rows, own)
    lse = tl.load(field(sums, LSE) + rows, own, 0.0)
    reach = count_visible_keys(load_extent(sums, rows, own), window)
    # Padding sees no key, and its `grad_out` may hold anything.
    delta = tl.where(reach > 0, tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1), 0.0)

    result = tl.full([CONFIG.block_queries, CONFIG.key_width], 0, tl.float32)
    row_sum = tl.full([CONFIG.block_queries], 0, tl.float32)
    for position in range(first_key // STEP * STEP, run.stop, STEP):
        columns = position + tl.arange(0, STEP)
        needed = (columns >= first_key) & (columns < run.stop)
        keys = load_rows(k_head, position, needed, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, needed, CONFIG.value_size, CONFIG.value_width)
        high, low = load_prefix(sums, columns, needed)
        decay = (prefix[:, None] - high[None, :]) + (prefix_low[:, None] - low[None, :])
        logits = form_logits(row_products(queries, keys, CONFIG), logit_options, decay)
        visible = is_visible(rows[:, None], columns[None, :], reach[:, None])
        weights = tl.exp2(logits - lse[:, None])
        grad_logits = logits_gradient(weights, row_products(grads, values, CONFIG), delta[:, None])
        grad_logits = tl.where(visible, grad_logits, 0.0)
        row_sum += tl.sum(grad_logits, 1)
        result = add_product(result, grad_logits, only_finite(keys), CONFIG)

    store_delta(run_fields(all_rows, head, run, slots, ROW_FIELDS), rows, delta, row_sum, own)
    store_rows(head_of(dq, 0, head, 0, CONFIG), start, own, result * logit_options.scale, CONFIG.key_size)
