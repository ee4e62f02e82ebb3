# A copy of shared/src/kernel_shared/copied/attention/sm90/backward_dq.py. Edit that file and run `nox -s sync`.
"""dq = scale dS k, with queries resident and keys streamed."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...layouts import memory_layout
from ...rings import Ring, pin_next_wait, release, wait_full
from ..logits import LogitOptions, logits_gradient, through_dropout, through_softcap
from ..pairs import load_bias
from ..tiles import View, head_of
from .jobs import BIAS, DELTA, HIDDEN_KEY, HIDDEN_QUERY, Job, read_job
from .products import (
    Resident,
    await_totals,
    drop_resident,
    start_adding,
    start_product,
    take_resident,
    tile_parts,
    zero_totals,
)
from .queues import Queues
from .results import row_addresses, store_result, store_split_result
from .warpgroup import (
    Tile,
    as_operand,
    await_scores,
    is_visible,
    locate_pairs,
    masked_tiles,
    no_partial_sums,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    row_sums,
    tile_logits,
    zero_hidden_rows,
)


class DqOperands(NamedTuple):
    out: View
    dq: View
    logit_options: LogitOptions
    window: gl.tensor | None
    destination: gl.tuple
    """For `save_rows(destination, job, rows, bias, delta, sums of dS)`, which stores what the keys' kernel needs."""
    entries: gl.tensor | None
    """For jobs that are one of several splits."""


class _Queries(NamedTuple):
    q: Resident
    grad_out: Resident
    bias: gl.tensor
    delta: gl.tensor


@gluon.jit
def _add_output_products(
    delta: gl.tensor, out: View, job: Job, grad_outs: Ring, count: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Adds each query's out . grad_out."""
    head, parts = (
        head_of(out, job.batch, job.head, job.token, CONFIG),
        tile_parts(grad_outs, count, CONFIG.value_columns),
    )
    outputs: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        pointers, exists = row_addresses(
            head, job, GROUP, CONFIG.value_size, part * parts[0].shape[1], parts[part].shape[1]
        )
        outputs += (gl.load(pointers, exists, 0.0),)
    wait_full(grad_outs, count)
    for part in gl.static_range(len(parts)):
        grads = parts[part].load(memory_layout(parts[part].shape[1]))
        delta += gl.convert_layout(gl.sum(outputs[part].to(gl.float32) * grads.to(gl.float32), 1), delta.type.layout)
    return delta


@gluon.jit
def _step(
    dq: gl.tuple,
    sums: gl.tensor,
    held: _Queries,
    queues: Queues,
    operands: DqOperands,
    job: Job,
    job_count: gl.tensor,
    count: gl.tensor,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    keys, values, tile = queues.first, queues.second, Tile(queues.jobs, job_count, queues.first, count)
    wait_full(keys.ring, count)
    if MASKED:
        zero_hidden_rows(keys.ring, keys, count, HIDDEN_KEY)
    pending_scores = start_product(held.q, keys.ring, count, CONFIG)
    wait_full(values, count)
    pending_grads = start_product(held.grad_out, values, count, CONFIG)

    options, pairs = operands.logit_options, locate_pairs(job, tile, False, GROUP, CONFIG)
    pair_bias = load_bias(options.bias, pairs, CONFIG)
    scores, column_bias = await_scores(pending_scores, len(held.grad_out.parts), tile, CONFIG)
    weights = gl.exp2(tile_logits(scores, options, held.bias, column_bias, pair_bias, tile, MASKED, GROUP, CONFIG))
    weights = through_softcap(weights, scores, options)
    pin_next_wait(values, count)
    grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])
    release(values, count, ONLY_ASYNC=True)

    grad_logits = logits_gradient(weights, through_dropout(grad_weights, options, pairs), held.delta[:, None])
    if MASKED:
        grad_logits = gl.where(is_visible(tile, operands.window, False, GROUP, CONFIG), grad_logits, 0.0)
    sums += partial_sums(grad_logits)  # The compiler drops this unless `save_rows` uses it.
    operand = as_operand(grad_logits, values.buffers.dtype, dq[0])
    dq = await_totals(start_adding(dq, operand, keys.ring, count), (operand,))[0]
    release(keys.ring, count, ONLY_ASYNC=True)
    return dq, sums


@gluon.jit
def backward_dq(
    queues: Queues, operands: DqOperands, save_rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    gl.static_assert(CONFIG.resident_bias, "the queries' bias holds their log-sum-exp")
    jobs = queues.jobs
    queries, grad_outs = queues.resident
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        delta = resident_data(jobs, job_count, DELTA, GROUP, CONFIG)
        bias = resident_data(jobs, job_count, BIAS, GROUP, CONFIG)
        dq, sums = zero_totals(queries, CONFIG.key_columns), no_partial_sums()
        if job.tiles > 0:
            delta = _add_output_products(delta, operands.out, job, grad_outs, 2 * query_count + GROUP, GROUP, CONFIG)
            q = take_resident(queries, 2 * query_count + GROUP, CONFIG.key_columns, CONFIG)
            grads = take_resident(grad_outs, 2 * query_count + GROUP, CONFIG.value_columns, CONFIG)
            held = _Queries(q, grads, bias, delta)
            for index in range(masked_tiles(job)):
                dq, sums = _step(dq, sums, held, queues, operands, job, job_count, count + index, True, GROUP, CONFIG)
            for tile in range(count + job.masked_tiles, count + job.tiles):
                dq, sums = _step(dq, sums, held, queues, operands, job, job_count, tile, False, GROUP, CONFIG)
            drop_resident(q, CONFIG)
            drop_resident(grads, CONFIG)
            query_count, count = query_count + 1, count + job.tiles

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_QUERY
        release(jobs.ring, job_count)
        row_sum = gl.where(live, row_sums(sums, CONFIG), 0.0)
        save_rows(operands.destination, job, resident_rows(GROUP, CONFIG), bias, gl.where(live, delta, 0.0), row_sum)
        result = [part * operands.logit_options.scale for part in dq]
        if operands.entries is not None and job.splits > 1:
            store_split_result(operands.entries, job, result, live, GROUP, CONFIG.key_width)
        else:
            dq_head = head_of(operands.dq, job.batch, job.head, job.token, CONFIG)
            store_result(dq_head, job, result, live, GROUP, CONFIG.key_size)
        job_count += 1
        job = read_job(jobs, job_count)
