# A copy of shared/src/kernel_shared/copied/attention/sm90/backward_dq.py. Edit that file and run `nox -s sync`.
"""dq = scale dS k, with queries resident and keys streamed."""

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
    memory_layout,
    no_partial_sums,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    row_addresses,
    row_sums,
    start_product,
    store_result,
    take_resident,
    tile_logits,
    zero_hidden_rows,
    zeros,
)


class DqOperands(NamedTuple):
    out: View
    dq: View
    logit_options: LogitOptions
    window: gl.tensor
    destination: gl.tuple
    """For `save_rows(destination, job, rows, bias, delta, sums of dS)`, which stores what the keys' kernel needs."""


class _Queries(NamedTuple):
    q: gl.base_value
    grad_out: gl.base_value
    bias: gl.tensor
    delta: gl.tensor


@gluon.jit
def _step(
    dq: gl.tensor,
    sums: gl.tensor,
    held: _Queries,
    queues: Queues,
    operands: DqOperands,
    job_count: gl.tensor,
    count: gl.tensor,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    keys, values, tile = queues.first, queues.second, Tile(queues.jobs, job_count, queues.first, count)
    wait_full(keys.ring, count)
    if MASKED:
        zero_hidden_rows(keys.ring, keys, count, HIDDEN_KEY)
    pending_scores = start_product(held.q, keys.ring, count)
    wait_full(values, count)
    pending_grads = start_product(held.grad_out, values, count)

    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    weights = gl.exp2(tile_logits(scores, operands.logit_options, held.bias, tile, MASKED, GROUP, CONFIG))
    pin_next_wait(values, count)
    grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])
    release(values, count, ONLY_ASYNC=True)

    grad_logits = logits_gradient(weights, grad_weights, held.delta[:, None])
    if MASKED:
        grad_logits = gl.where(is_visible(tile, operands.window, False, GROUP, CONFIG), grad_logits, 0.0)
    sums += partial_sums(grad_logits)  # The compiler drops this unless `save_rows` uses it.
    operand = as_operand(grad_logits, values.buffers.dtype, dq.shape[1])
    pending_dq = warpgroup_mma(operand, buffer(keys.ring, count), dq, is_async=True)
    dq, operand = warpgroup_mma_wait(0, deps=[pending_dq, operand])
    release(keys.ring, count, ONLY_ASYNC=True)
    return dq, sums


@gluon.jit
def backward_dq(
    queues: Queues, operands: DqOperands, save_rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    gl.static_assert(CONFIG.resident_bias, "the queries' bias holds their log-sum-exp")
    jobs = queues.jobs
    queries, grad_outs = queues.resident
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        delta = resident_data(jobs, job_count, DELTA, GROUP, CONFIG)
        bias = resident_data(jobs, job_count, BIAS, GROUP, CONFIG)
        dq, sums = zeros(CONFIG.key_width), no_partial_sums()
        if job.tiles > 0:
            out_head = head_of(operands.out, job.batch, job.head, job.token, CONFIG)
            pointers, exists = row_addresses(out_head, job, GROUP, CONFIG.value_size, CONFIG.value_width)
            products = gl.load(pointers, exists, 0.0).to(gl.float32)
            wait_full(grad_outs, query_count)
            products *= buffer(grad_outs, query_count).load(memory_layout(CONFIG.value_width)).to(gl.float32)
            delta += gl.convert_layout(gl.sum(products, 1), delta.type.layout)

            q, grads = take_resident(queries, query_count, CONFIG), take_resident(grad_outs, query_count, CONFIG)
            held = _Queries(q, grads, bias, delta)
            for index in range(masked_tiles(job)):
                dq, sums = _step(dq, sums, held, queues, operands, job_count, count + index, True, GROUP, CONFIG)
            for tile in range(count + job.masked_tiles, count + job.tiles):
                dq, sums = _step(dq, sums, held, queues, operands, job_count, tile, False, GROUP, CONFIG)
            drop_resident(queries, query_count, CONFIG)
            drop_resident(grad_outs, query_count, CONFIG)
            query_count, count = query_count + 2, count + job.tiles

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_QUERY
        release(jobs.ring, job_count)
        row_sum = gl.where(live, row_sums(sums, CONFIG), 0.0)
        save_rows(operands.destination, job, resident_rows(GROUP, CONFIG), bias, gl.where(live, delta, 0.0), row_sum)
        dq_head = head_of(operands.dq, job.batch, job.head, job.token, CONFIG)
        store_result(dq_head, job, dq * operands.logit_options.scale, live, GROUP, CONFIG.key_size)
        job_count += 1
        job = read_job(jobs, job_count)
