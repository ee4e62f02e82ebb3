# A copy of shared/src/kernel_shared/copied/attention/sm90/backward_dq.py. Edit that file and run `nox -s sync`.
"""dS = P (grad_out.v - DELTA) and grad_q = scale dS k, with queries resident and keys streamed."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..tiles import LOG2_E, head_of
from .jobs import BIAS, DELTA, HIDDEN_KEY, HIDDEN_QUERY, read_job
from .queues import Queues
from .rings import buffer, release, wait_full
from .warpgroup import (
    as_operand,
    drop_resident,
    masked_gate_terms,
    masked_tiles,
    memory_layout,
    no_partial_sums,
    partial_sums,
    resident_positions,
    resident_rows,
    resident_term,
    row_addresses,
    row_sums,
    start_product,
    store_result,
    streamed_positions,
    streamed_term,
    take_resident,
    within_window,
    zero_hidden_rows,
    zeros,
)


@gluon.jit
def _step(
    state: gl.tuple,
    held: gl.tuple,
    queues: Queues,
    job_count: gl.tensor,
    count: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    SETUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    result, row_sum = state
    q, grads, bias, delta = held
    jobs, keys, values = queues.jobs, queues.first, queues.second
    wait_full(keys.ring, count)
    if MASKED:
        zero_hidden_rows(keys.ring, keys, count, HIDDEN_KEY)
    pending_scores = start_product(q, keys.ring, count)
    wait_full(values, count)
    pending_grads = start_product(grads, values, count)

    logits = warpgroup_mma_wait(1, deps=[pending_scores]) * scale
    if not SETUP.gated:
        logits += bias[:, None]
    elif MASKED:
        logits += masked_gate_terms(jobs, job_count, keys, count, GROUP, SETUP)
    else:
        logits = logits + streamed_term(keys, count, BIAS)[None, :] + bias[:, None]
    weights = gl.exp2(logits)
    wait_full(values, count)  # It has arrived, but this keeps ptxas from moving the next wait above the exponentials.
    grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])
    release(values, count, ONLY_ASYNC=True)

    grad_logits = weights * (grad_weights - delta[:, None])
    if MASKED:
        distance = resident_positions(jobs, job_count, GROUP, SETUP)[:, None] - streamed_positions(keys, count)[None, :]
        grad_logits = gl.where(within_window(distance, window), grad_logits, 0.0)
    if SETUP.gated:
        row_sum += partial_sums(grad_logits)
    operand = as_operand(grad_logits, values.buffers.dtype, result.shape[1])
    pending_result = warpgroup_mma(operand, buffer(keys.ring, count), result, is_async=True)
    result, operand = warpgroup_mma_wait(0, deps=[pending_result, operand])
    release(keys.ring, count, ONLY_ASYNC=True)
    return result, row_sum


@gluon.jit
def grad_queries(
    queues: Queues,
    operands: gl.tuple,
    save_rows: gl.constexpr,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    """`save_rows(saved, job, rows, bias, delta, row_sum)` stores what the keys' kernel needs."""
    jobs = queues.jobs
    queries, grad_outs = queues.resident
    out_view, grad_view, scale, window, saved = operands
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    log2_scale = scale * LOG2_E
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        delta = resident_term(jobs, job_count, DELTA, GROUP, SETUP)
        bias = resident_term(jobs, job_count, BIAS, GROUP, SETUP)
        state = (zeros(SPEC.key_width), no_partial_sums())
        if job.tiles > 0:
            out_head = head_of(out_view, job.batch, job.head, job.token, SPEC)
            pointers, exists = row_addresses(out_head, job, GROUP, SPEC.value_size, SPEC.value_width)
            products = gl.load(pointers, exists, 0.0).to(gl.float32)
            wait_full(grad_outs, query_count)
            products *= buffer(grad_outs, query_count).load(memory_layout(SPEC.value_width)).to(gl.float32)
            delta += gl.convert_layout(gl.sum(products, 1), delta.type.layout)

            q, grads = take_resident(queries, query_count, SETUP), take_resident(grad_outs, query_count, SETUP)
            held = (q, grads, bias, delta)
            for index in range(masked_tiles(job)):
                state = _step(state, held, queues, job_count, count + index, log2_scale, window, True, GROUP, SETUP)
            for tile in range(count + job.masked_tiles, count + job.tiles):
                state = _step(state, held, queues, job_count, tile, log2_scale, window, False, GROUP, SETUP)
            drop_resident(queries, query_count, SETUP)
            drop_resident(grad_outs, query_count, SETUP)
            query_count, count = query_count + 2, count + job.tiles

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, SETUP) != HIDDEN_QUERY
        release(jobs.ring, job_count)
        result, row_sum = state[0], row_sums(state[1], SETUP)
        rows = resident_rows(GROUP, SETUP)
        save_rows(saved, job, rows, bias, gl.where(live, delta, 0.0), gl.where(live, row_sum, 0.0))
        grad_head = head_of(grad_view, job.batch, job.head, job.token, SPEC)
        store_result(grad_head, job, result * scale, live, GROUP, SPEC.key_size)
        job_count += 1
        job = read_job(jobs, job_count)
