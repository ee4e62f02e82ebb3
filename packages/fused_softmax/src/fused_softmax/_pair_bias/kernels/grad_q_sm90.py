"""`grad_q.py` for Hopper. `stages_sm90.py` describes the design."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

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
    UNSPECIALIZED,
    View,
    padded,
    recompute_weights,
)


@gluon.jit
def _grad_q(stages: Stages, work: Work, operands: gl.tuple, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    grad_q, deltas, scale = operands
    STEP: gl.constexpr = CONFIG.step
    count = gl.to_tensor(0)
    for row in range(work.first_row, work.rows, work.row_step):
        share = find_share(work, row, GROUP, False)
        query_tile, row_max = take_resident(stages, count, GROUP, CONFIG)
        grads, log_sum = take_resident(stages, count + 1, GROUP, CONFIG)
        outs = take_resident(stages, count + 2, GROUP, CONFIG)[0]
        count += 3
        delta = gl.convert_layout(gl.sum(grads.to(gl.float32) * outs.to(gl.float32), 1), row_max.type.layout)
        own_deltas = deltas + share.place.number * padded(work.resident_tokens)
        gl.store(own_deltas + resident_tokens(share, CONFIG), delta, share.exists)
        total = zeros(CONFIG.width)
        for _ in range(share.steps):
            wait_full(stages.ring, count)
            for first in gl.static_range(0, TILE, STEP):
                key_tile = streamed_tile(stages, count, 0, first, GROUP, CONFIG)
                pending_scores = start_products(query_tile, key_tile)
                pending_grads = start_products(grads, streamed_tile(stages, count, 1, first, GROUP, CONFIG))
                bias = streamed_bias(stages, count, first, GROUP, CONFIG)
                mask = streamed_vector(stages, count, 0, first, GROUP, CONFIG)
                scores, grad_weights = warpgroup_mma_wait(0, deps=[pending_scores, pending_grads])
                logits = masked_logits(scores, scale, bias, mask, CONFIG)
                weights = recompute_weights(logits, row_max[:, None], log_sum[:, None])
                adding = start_adding(total, weights * (grad_weights - delta[:, None]), key_tile)
                total = warpgroup_mma_wait(0, deps=adding)[0]
            release(stages.ring, count)
            count += 1
        count = pass_over(stages, count, share.job_steps - share.steps)
        store_resident(grad_q, share, work, total * scale, CONFIG)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def grad_q_kernel_sm90(
    q: tma.tensor_descriptor,
    k: View,
    v: View,
    grad_out: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    grad_q: View,
    statistics: gl.tensor,
    deltas: gl.tensor,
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
    of_queries = Side((q, grad_out, out), ((statistics, 2), (statistics + padded(queries), 2)), ())
    sources = (of_queries, Side((), ((masks, 1),), (k, v)), bias)
    run_partitions(load_jobs, sources, _grad_q, (grad_q, deltas, scale), stages, work, False, CONFIG)
