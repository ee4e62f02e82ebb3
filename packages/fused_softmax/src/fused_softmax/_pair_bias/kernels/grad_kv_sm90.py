"""`grad_kv.py` for Hopper. `stages_sm90.py` describes the design."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ..._common.layouts import as_rows_of
from ..._common.rings import release, wait_full
from .loader_sm90 import Side, load_jobs
from .products_sm90 import start_adding, start_products, zeros
from .stages_sm90 import (
    TILE,
    Stages,
    Work,
    find_share,
    find_work,
    make_stages,
    pass_over,
    run_partitions,
    store_resident,
    streamed_bias,
    streamed_tile,
    streamed_vector,
    take_resident,
)
from .tiles import (
    HIDDEN,
    UNSPECIALIZED,
    View,
    form_logits,
    padded,
    recompute_weights,
)


@gluon.jit
def _grad_kv(stages: Stages, work: Work, operands: gl.tuple, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    grad_k, grad_v, scale = operands
    STEP: gl.constexpr = CONFIG.step
    count = gl.to_tensor(0)
    for row in range(work.first_row, work.rows, work.row_step):
        share = find_share(work, row, GROUP, True)
        key_tile, mask = take_resident(stages, count, GROUP, CONFIG)
        values = take_resident(stages, count + 1, GROUP, CONFIG)[0]
        count += 2
        of_keys, of_values = zeros(CONFIG.width), zeros(CONFIG.width)
        for _step in range(share.steps):
            wait_full(stages.ring, count)
            for first in gl.static_range(0, TILE, STEP):
                query_tile = streamed_tile(stages, count, 0, first, GROUP, CONFIG)
                grads = streamed_tile(stages, count, 1, first, GROUP, CONFIG)
                pending_scores = start_products(key_tile, query_tile)
                bias = streamed_bias(stages, count, first, GROUP, CONFIG)
                row_max = streamed_vector(stages, count, 0, first, GROUP, CONFIG)
                log_sum = streamed_vector(stages, count, 1, first, GROUP, CONFIG)
                logits = form_logits(warpgroup_mma_wait(0, deps=[pending_scores]), scale, bias, mask[:, None], CONFIG)
                pending_grads = start_products(values, grads)
                weights = recompute_weights(logits, row_max, log_sum)
                delta = streamed_vector(stages, count, 2, first, GROUP, CONFIG)
                grad_logits = weights * (warpgroup_mma_wait(0, deps=[pending_grads]) - delta)
                adding = start_adding(of_values, weights, grads) + start_adding(of_keys, grad_logits, query_tile)
                of_values, _, of_keys, _ = warpgroup_mma_wait(0, deps=adding)
            release(stages.ring, count)
            count += 1
        count = pass_over(stages, count, share.job_steps - share.steps)
        real = as_rows_of(mask, of_keys) != HIDDEN
        store_resident(grad_k, share, work, gl.where(real, of_keys * scale, 0.0), CONFIG)
        store_resident(grad_v, share, work, gl.where(real, of_values, 0.0), CONFIG)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def grad_kv_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad_k: View,
    grad_v: View,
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
    work, stages = find_work(stops, splits, rows, heads, keys, queries), make_stages(q, bias, CONFIG.stages, CONFIG)
    of_queries = Side((q, grad_out), ((statistics, 2), (statistics + padded(queries), 2), (deltas, 1)), ())
    sources = (Side((k, v), ((masks, 1),), ()), of_queries, bias)
    run_partitions(load_jobs, sources, _grad_kv, (grad_k, grad_v, scale), stages, work, True, CONFIG)
