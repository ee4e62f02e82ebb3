"""`attend.py` for Hopper. `stages_sm90.py` describes the design."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ..._common.layouts import as_rows_of, result_layout
from ..._common.rings import release, wait_full
from .loader_sm90 import Side, load_jobs
from .products_sm90 import masked_logits, start_adding, start_products, zeros
from .stages_sm90 import (
    TILE,
    Stages,
    Work,
    find_share,
    find_work,
    make_stages,
    pass_over,
    resident_tokens,
    run_partitions,
    store_resident,
    streamed_bias,
    streamed_tile,
    streamed_vector,
    take_resident,
)
from .tiles import (
    LEAST_LOGIT,
    LOG2_E,
    UNSPECIALIZED,
    View,
    store_statistics,
)


@gluon.jit
def _attend(stages: Stages, work: Work, operands: gl.tuple, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    out, statistics, scale = operands
    STEP: gl.constexpr = CONFIG.step
    count = gl.to_tensor(0)
    for row in range(work.first_row, work.rows, work.row_step):
        share = find_share(work, row, GROUP, False)
        query_tile = take_resident(stages, count, GROUP, CONFIG)[0]
        count += 1
        # Each thread sums its own weights, which takes no exchange between threads.
        total, sums = zeros(CONFIG.width), zeros(8)
        row_max = gl.full([TILE], LEAST_LOGIT, gl.float32, gl.SliceLayout(1, result_layout(CONFIG.step)))
        for _ in range(share.steps):
            wait_full(stages.ring, count)
            for first in gl.static_range(0, TILE, STEP):
                pending = start_products(query_tile, streamed_tile(stages, count, 0, first, GROUP, CONFIG))
                bias = streamed_bias(stages, count, first, GROUP, CONFIG)
                mask = streamed_vector(stages, count, 0, first, GROUP, CONFIG)
                logits = masked_logits(warpgroup_mma_wait(0, deps=[pending]), scale, bias, mask, CONFIG)
                new_max = gl.maximum(row_max, gl.max(logits, 1))
                weights, rescale = gl.exp2((logits - new_max[:, None]) * LOG2_E), gl.exp2((row_max - new_max) * LOG2_E)
                values = streamed_tile(stages, count, 1, first, GROUP, CONFIG)
                adding = start_adding(total * as_rows_of(rescale, total), weights, values)
                own_sums = gl.sum(weights.reshape(TILE, CONFIG.step // 8, 8), 1)
                sums = sums * as_rows_of(rescale, sums) + gl.convert_layout(own_sums, result_layout(8))
                total, row_max = warpgroup_mma_wait(0, deps=adding)[0], new_max
            release(stages.ring, count)
            count += 1
        count = pass_over(stages, count, share.job_steps - share.steps)

        row_sum, tokens = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout), resident_tokens(share, CONFIG)
        store_resident(out, share, work, total * as_rows_of(1 / row_sum, total), CONFIG)
        if share.exists:
            store_statistics(statistics, share.place, work.resident_tokens, tokens, share.stop, row_max, row_sum)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def attend_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: View,
    out: View,
    statistics: gl.tensor,
    bias: tma.tensor_descriptor,
    masks: gl.tensor,
    stops: gl.tensor,
    rows: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    scale: gl.tensor,
    splits: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    work, stages = find_work(stops, splits, rows, heads, queries, keys), make_stages(q, bias, CONFIG.stages, CONFIG)
    sources = (Side((q,), (), ()), Side((k,), ((masks, 1),), (v,)), bias)
    run_partitions(load_jobs, sources, _attend, (out, statistics, scale), stages, work, False, CONFIG)
