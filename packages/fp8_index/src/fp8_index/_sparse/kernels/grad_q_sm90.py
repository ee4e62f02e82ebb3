"""`grad_q.py` for Hopper, in the design of `queues_sm90.py`. The weights are dS. The scorer sums the rest."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._common.attention.logits import LOG2_E
from ..._common.layouts import result_layout
from ..._common.rings import publish, release, wait_full
from .loader_sm90 import load_jobs
from .operands import UNSPECIALIZED, Table, View, in_pool, load_indices, load_rows_data
from .products_sm90 import ADDER_REGISTERS, add_keys, end_job, put_weights, start_products, zeros
from .queues_sm90 import (
    HALF,
    HEADS,
    Tokens,
    Weights,
    Work,
    find_job,
    make_heads,
    make_keys,
    make_weights,
    parts_of,
    resident_parts,
)


@gluon.jit
def _score(
    residents: gl.tuple,
    keys: Tokens,
    weights: Weights,
    work: Work,
    lse: gl.tensor,
    deltas: gl.tensor,
    grad_q: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.block_keys
    LAYOUT: gl.constexpr = result_layout(STEP)
    REST: gl.constexpr = CONFIG.rest_width
    job_count, count, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    ones = gl.full([HEADS], 1, gl.float32, gl.SliceLayout(1, LAYOUT))
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, of_rest = find_job(work, number, CONFIG), zeros(REST)
        shift, delta = load_rows_data(
            lse, deltas, job.query, job.first_head + gl.arange(0, HEADS, ones.type.layout), CONFIG
        )
        for index in gl.static_range(2):
            wait_full(residents[index].ring, job_count)
        for tile in range(job.tiles):
            slots = load_indices(
                work.indices, job.query, tile * STEP + gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT)), work.picks
            )
            wait_full(keys.ring, count)
            parts = parts_of(keys, count)
            pending_scores = start_products(resident_parts(residents[0], count), parts)
            pending_grads = start_products(resident_parts(residents[1], count), parts)
            scores, grad_weights = warpgroup_mma_wait(0, deps=[pending_scores, pending_grads])
            grad_logits = gl.exp2((scores * scale - shift[:, None]) * LOG2_E) * (grad_weights - delta[:, None])
            grad_logits = gl.where(in_pool(slots, work.pool_rows)[None, :], grad_logits, 0.0).to(parts[0].dtype)
            put_weights(weights, sent, grad_logits, ones)
            if CONFIG.rest_size > 0:
                left = gl.convert_layout(grad_logits, gl.DotOperandLayout(0, result_layout(REST), 2))
                of_rest = warpgroup_mma(left, parts[2], of_rest)
            publish(weights.ring, sent)
            count += 1
            sent += 1
        for index in gl.static_range(2):
            release(residents[index].ring, job_count, ONLY_ASYNC=True)
        job_count += 1
        end_job(weights, sent, ones * scale)
        sent += 1
        if CONFIG.rest_size > 0:
            heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, result_layout(REST)))[:, None]
            features = gl.arange(0, REST, gl.SliceLayout(0, result_layout(REST)))[None, :] + 2 * HALF
            pointers = grad_q + (job.query * CONFIG.heads + heads) * (2 * HALF + REST) + features
            gl.store(pointers, (of_rest * scale).to(grad_q.dtype.element_ty), heads < CONFIG.heads)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "jobs"])
def grad_q_kernel_sm90(
    q: View,
    pool: View,
    indices: Table,
    grad_out: View,
    lse: gl.tensor,
    deltas: gl.tensor,
    pool_rows: gl.tensor,
    picks: gl.tensor,
    scale: gl.tensor,
    jobs: gl.tensor,
    CONFIG: gl.constexpr,
    grad_q: gl.tensor,
) -> None:
    SIZE: gl.constexpr = CONFIG.value_size + CONFIG.rest_size
    work, weights = Work(indices, pool_rows, picks, gl.to_tensor(1), jobs), make_weights(q, CONFIG.block_keys)
    residents = make_heads(q, CONFIG.rest_size, 1), make_heads(grad_out, 0, 1)
    keys = make_keys(q, pool, 2, CONFIG)
    gl.warp_specialize(
        [
            (load_jobs, (residents, keys, work, (q, grad_out), pool, CONFIG)),
            (_score, (residents, keys, weights, work, lse, deltas, grad_q, scale, CONFIG)),
            (add_keys, (keys.ring, weights, work, grad_q, None, SIZE, 0, CONFIG)),
            (add_keys, (keys.ring, weights, work, grad_q, None, SIZE, 1, CONFIG)),
        ],
        [4, 4, 4],
        [CONFIG.scorer_registers, ADDER_REGISTERS, ADDER_REGISTERS],
    )
