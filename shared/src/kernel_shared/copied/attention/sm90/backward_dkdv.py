"""dv = P' grad_out and dk = scale dS' q, with keys resident and queries streamed.

The query heads of a group come as consecutive jobs with the same resident tiles, and are summed in registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..logits import LogitOptions, logits_gradient
from ..tiles import View, head_of
from .jobs import BIAS, DELTA, HIDDEN_KEY, HIDDEN_QUERY, read_job
from .queues import Queues
from .rings import buffer, pin_next_wait, release, wait_full
from .warpgroup import (
    Tile,
    as_operand,
    drop_resident,
    is_visible,
    masked_tiles,
    no_partial_sums,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    row_sums,
    start_product,
    store_result,
    streamed_data,
    take_resident,
    tile_logits,
    zero_hidden_rows,
    zeros,
)


class DkdvOperands(NamedTuple):
    dk: View
    dv: View
    group: gl.tensor
    logit_options: LogitOptions
    window: gl.tensor
    destination: gl.tuple | None
    """For `save_columns(destination, job, rows, sums of dS, GROUP)`, if the package wants each loaded job's sums."""


class _Keys(NamedTuple):
    k: gl.base_value
    v: gl.base_value
    bias: gl.tensor


class _Sums(NamedTuple):
    dk: gl.tensor
    dv: gl.tensor
    grad_logits: gl.tensor
    """Partial sums for each key. The compiler drops them unless they are saved."""


@gluon.jit
def _step(
    sums: _Sums,
    held: _Keys,
    queues: Queues,
    operands: DkdvOperands,
    job_count: gl.tensor,
    count: gl.tensor,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> _Sums:
    queries, grad_outs, tile = queues.first, queues.second, Tile(queues.jobs, job_count, queues.first, count)
    wait_full(queries.ring, count)
    if MASKED:
        zero_hidden_rows(queries.ring, queries, count, HIDDEN_QUERY)
        zero_hidden_rows(grad_outs, queries, count, HIDDEN_QUERY)
    pending_scores = start_product(held.k, queries.ring, count)
    wait_full(grad_outs, count)
    pending_grads = start_product(held.v, grad_outs, count)

    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    row_bias = held.bias if CONFIG.resident_bias else None
    logits = tile_logits(scores, operands.logit_options, row_bias, tile, MASKED, GROUP, CONFIG)
    if MASKED:
        logits = gl.where(is_visible(tile, operands.window, True, GROUP, CONFIG), logits, float("-inf"))
    weights = gl.exp2(logits)
    pin_next_wait(grad_outs, count)
    grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])

    grad_logits = logits_gradient(weights, grad_weights, streamed_data(queries, count, DELTA)[None, :])
    key_sums = sums.grad_logits + partial_sums(grad_logits)
    for_dv = as_operand(weights, grad_outs.buffers.dtype, CONFIG.value_width)
    for_dk = as_operand(grad_logits, grad_outs.buffers.dtype, CONFIG.key_width)
    pending_dv = warpgroup_mma(for_dv, buffer(grad_outs, count), sums.dv, is_async=True)
    pending_dk = warpgroup_mma(for_dk, buffer(queries.ring, count), sums.dk, is_async=True)
    dv, dk, for_dv, for_dk = warpgroup_mma_wait(0, deps=[pending_dv, pending_dk, for_dv, for_dk])
    release(queries.ring, count, ONLY_ASYNC=True)
    release(grad_outs, count, ONLY_ASYNC=True)
    return _Sums(dk, dv, key_sums)


@gluon.jit
def backward_dkdv(
    queues: Queues, operands: DkdvOperands, save_columns: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    gl.static_assert(CONFIG.streamed_bias, "the queries' bias holds their log-sum-exp")
    jobs = queues.jobs
    keys, values = queues.resident
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        dk, dv = zeros(CONFIG.key_width), zeros(CONFIG.value_width)
        if job.loaded != 0:
            k, v = take_resident(keys, key_count, CONFIG), take_resident(values, key_count, CONFIG)
            for member in range(operands.group):
                if member > 0:
                    release(jobs.ring, job_count)
                    job_count += 1
                job = read_job(jobs, job_count)
                held = _Keys(k, v, resident_data(jobs, job_count, BIAS, GROUP, CONFIG))
                sums = _Sums(dk, dv, no_partial_sums())
                if job.tiles > 0:
                    for index in range(masked_tiles(job)):
                        sums = _step(sums, held, queues, operands, job_count, count + index, True, GROUP, CONFIG)
                    for tile in range(count + job.masked_tiles, count + job.tiles):
                        sums = _step(sums, held, queues, operands, job_count, tile, False, GROUP, CONFIG)
                count += job.tiles
                dk, dv = sums.dk, sums.dv
                if save_columns is not None:
                    key_sums = resident_data(jobs, job_count, DELTA, GROUP, CONFIG) + row_sums(sums.grad_logits, CONFIG)
                    key_sums = gl.where(resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_KEY, key_sums, 0.0)
                    rows = resident_rows(GROUP, CONFIG)
                    save_columns(operands.destination, read_job(jobs, job_count), rows, key_sums, GROUP)
            drop_resident(keys, key_count, CONFIG)
            drop_resident(values, key_count, CONFIG)
            key_count += 2

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_KEY
        release(jobs.ring, job_count)
        dk_head = head_of(operands.dk, job.batch, job.head // operands.group, job.token, CONFIG)
        store_result(dk_head, job, dk * operands.logit_options.scale, live, GROUP, CONFIG.key_size)
        dv_head = head_of(operands.dv, job.batch, job.head // operands.group, job.token, CONFIG)
        store_result(dv_head, job, dv, live, GROUP, CONFIG.value_size)
        job_count += 1
        job = read_job(jobs, job_count)
