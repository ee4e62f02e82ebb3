"""`forward.py` for short sequences. One program owns one tile of queries of one head."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions, form_logits
from ..._common.attention.matmuls import row_products
from ..._common.attention.softmax import add_tile, finish_rows, start_softmax
from ..._common.attention.tiles import View, head_of, load_rows, store_rows
from .blocks import LSE, SUM_FIELDS, UNSPECIALIZED, field, is_visible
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
def short_forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    all_sums: tl.tensor,
    plan: tl.tensor,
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
    prefix, prefix_low = load_prefix(sums, rows, own)
    reach = count_visible_keys(load_extent(sums, rows, own), window)

    state = start_softmax(CONFIG.block_queries, CONFIG.value_width)
    for position in range(first_key // STEP * STEP, run.stop, STEP):
        columns = position + tl.arange(0, STEP)
        needed = (columns >= first_key) & (columns < run.stop)
        keys = load_rows(k_head, position, needed, CONFIG.key_size, CONFIG.key_width)
        values = load_rows(v_head, position, needed, CONFIG.value_size, CONFIG.value_width)
        high, low = load_prefix(sums, columns, needed)
        low += tl.sum(values.to(tl.float32) * 0, 1)  # NaN if the value is not finite.
        decay = (prefix[:, None] - high[None, :]) + (prefix_low[:, None] - low[None, :])
        logits = form_logits(row_products(queries, keys, CONFIG), logit_options, decay)
        visible = is_visible(rows[:, None], columns[None, :], reach[:, None])
        state = add_tile(state, tl.where(visible, logits, float("-inf")), only_finite(values), CONFIG)

    finished = finish_rows(state.row_max, state.row_sum, reach > 0)
    result = tl.where(finished.live[:, None], state.out * finished.factor[:, None], 0.0)
    tl.store(field(sums, LSE) + rows, tl.where(finished.live, finished.lse, float("inf")), own)
    store_rows(head_of(out, 0, head, 0, CONFIG), start, own, result, CONFIG.value_size)
