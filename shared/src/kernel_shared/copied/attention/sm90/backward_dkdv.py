"""grad_v = P' grad_out and grad_k = scale dS' q, with keys resident and queries streamed.

The query heads of a group come as consecutive jobs with the same resident tiles, and are summed in registers.
"""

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
    no_partial_sums,
    partial_sums,
    resident_positions,
    resident_rows,
    resident_term,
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
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    grad_k, grad_v, column_sum = state
    k, v, bias = held
    jobs, queries, grad_outs = queues.jobs, queues.first, queues.second
    wait_full(queries.ring, count)
    if MASKED:
        zero_hidden_rows(queries.ring, queries, count, HIDDEN_QUERY)
        zero_hidden_rows(grad_outs, queries, count, HIDDEN_QUERY)
    pending_scores = start_product(k, queries.ring, count)
    wait_full(grad_outs, count)
    pending_grads = start_product(v, grad_outs, count)

    logits = warpgroup_mma_wait(1, deps=[pending_scores]) * scale
    if SETUP.gated and MASKED:
        logits += masked_gate_terms(jobs, job_count, queries, count, GROUP, SETUP)
    else:
        logits += streamed_term(queries, count, BIAS)[None, :]
        if SETUP.gated:
            logits += bias[:, None]
    if MASKED:
        distance = (
            streamed_positions(queries, count)[None, :] - resident_positions(jobs, job_count, GROUP, SETUP)[:, None]
        )
        logits = gl.where(within_window(distance, window), logits, float("-inf"))
    weights = gl.exp2(logits)
    wait_full(
        grad_outs, count
    )  # It has arrived, but this keeps ptxas from moving the next wait above the exponentials.
    grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])

    grad_logits = weights * (grad_weights - streamed_term(queries, count, DELTA)[None, :])
    if SETUP.gated:
        column_sum += partial_sums(grad_logits)
    for_values = as_operand(weights, grad_outs.buffers.dtype, grad_v.shape[1])
    for_keys = as_operand(grad_logits, grad_outs.buffers.dtype, grad_k.shape[1])
    pending_v = warpgroup_mma(for_values, buffer(grad_outs, count), grad_v, is_async=True)
    pending_k = warpgroup_mma(for_keys, buffer(queries.ring, count), grad_k, is_async=True)
    grad_v, grad_k, for_values, for_keys = warpgroup_mma_wait(0, deps=[pending_v, pending_k, for_values, for_keys])
    release(queries.ring, count, ONLY_ASYNC=True)
    release(grad_outs, count, ONLY_ASYNC=True)
    return grad_k, grad_v, column_sum


@gluon.jit
def grad_keys(
    queues: Queues,
    operands: gl.tuple,
    save_columns: gl.constexpr,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    """If SETUP.gated, `save_columns(saved, job, rows, column_sum, GROUP)` stores each loaded job's sums of dS."""
    jobs = queues.jobs
    keys, values = queues.resident
    grad_k_view, grad_v_view, group, scale, window, saved = operands
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    log2_scale = scale * LOG2_E
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        grad_k, grad_v = zeros(SPEC.key_width), zeros(SPEC.value_width)
        if job.loaded:
            k, v = take_resident(keys, key_count, SETUP), take_resident(values, key_count, SETUP)
            for member in range(group):
                if member > 0:
                    release(jobs.ring, job_count)
                    job_count += 1
                job = read_job(jobs, job_count)
                held = (k, v, resident_term(jobs, job_count, BIAS, GROUP, SETUP))
                state = (grad_k, grad_v, no_partial_sums())
                if job.tiles > 0:
                    for index in range(masked_tiles(job)):
                        state = _step(
                            state,
                            held,
                            queues,
                            job_count,
                            count + index,
                            log2_scale,
                            window,
                            True,
                            GROUP,
                            SETUP,
                        )
                    for tile in range(count + job.masked_tiles, count + job.tiles):
                        state = _step(
                            state,
                            held,
                            queues,
                            job_count,
                            tile,
                            log2_scale,
                            window,
                            False,
                            GROUP,
                            SETUP,
                        )
                count += job.tiles
                grad_k, grad_v, partial = state
                if SETUP.gated:
                    column_sum = resident_term(jobs, job_count, DELTA, GROUP, SETUP) + row_sums(partial, SETUP)
                    column_sum = gl.where(
                        resident_positions(jobs, job_count, GROUP, SETUP) != HIDDEN_KEY, column_sum, 0.0
                    )
                    save_columns(saved, read_job(jobs, job_count), resident_rows(GROUP, SETUP), column_sum, GROUP)
            drop_resident(keys, key_count, SETUP)
            drop_resident(values, key_count, SETUP)
            key_count += 2

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, SETUP) != HIDDEN_KEY
        release(jobs.ring, job_count)
        grad_k_head = head_of(grad_k_view, job.batch, job.head // group, job.token, SPEC)
        store_result(grad_k_head, job, grad_k * scale, live, GROUP, SPEC.key_size)
        grad_v_head = head_of(grad_v_view, job.batch, job.head // group, job.token, SPEC)
        store_result(grad_v_head, job, grad_v, live, GROUP, SPEC.value_size)
        job_count += 1
        job = read_job(jobs, job_count)
