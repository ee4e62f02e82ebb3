# A copy of shared/src/kernel_shared/copied/attention/sm90/backward_dkdv.py. Edit that file and run `nox -s sync`.
"""dv = P' grad_out and dk = scale dS' q, with keys resident and queries streamed.

The query heads of a group come as consecutive jobs with the same resident tiles, and are summed in registers.
The widest heads leave registers for only one of dk and dv, and take a launch for each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...rings import pin_next_wait, release, rewrite, wait_full
from ..logits import LogitOptions, logits_gradient, through_dropout, through_softcap
from ..pairs import drop, load_bias, rescale_kept
from ..tiles import View, head_of
from .jobs import BIAS, DELTA, HIDDEN_KEY, HIDDEN_QUERY, Job, read_job
from .ordered_dq import OrderedDq, hand_over_piece, share_grad_logits, start_piece
from .products import Resident, await_totals, drop_resident, start_adding, start_product, take_resident, zero_totals
from .queues import Queues
from .results import store_result, store_split_result
from .warpgroup import (
    Tile,
    as_operand,
    await_scores,
    has_hidden,
    is_visible,
    locate_pairs,
    masked_tiles,
    no_partial_sums,
    own_positions,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    row_sums,
    streamed_data,
    tile_logits,
    zero_hidden_rows,
    zero_rows,
)


class DkdvOperands(NamedTuple):
    dk: View
    dv: View
    group: gl.tensor
    logit_options: LogitOptions
    window: gl.tensor | None
    destination: gl.tuple | None
    """For `save_columns(destination, job, rows, sums of dS, GROUP)`, if the package wants each loaded job's sums."""
    entries: gl.tensor | None
    """For jobs that are one of several splits."""
    dq: OrderedDq | None


class _Keys(NamedTuple):
    k: Resident
    v: Resident | None
    bias: gl.tensor
    # The rest is for dq.
    all_real: gl.tensor
    first_count: gl.tensor


class _Sums(NamedTuple):
    dk: gl.tuple
    dv: gl.tuple
    """Each has no parts unless this launch gives it."""
    grad_logits: gl.tensor
    """Partial sums for each key. The compiler drops them unless they are saved."""


@gluon.jit
def _step(
    sums: _Sums,
    held: _Keys,
    queues: Queues,
    operands: DkdvOperands,
    job: Job,
    job_count: gl.tensor,
    count: gl.tensor,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> _Sums:
    # As in `await_scores`, if there are registers to hold it.
    EARLY_DELTA: gl.constexpr = CONFIG.block_streamed <= 64 and operands.logit_options.softcap is None
    queries, grad_outs, tile = queues.first, queues.second, Tile(queues.jobs, job_count, queues.first, count)
    wait_full(queries.ring, count)
    if MASKED:
        zero_hidden_rows(queries.ring, queries, count, HIDDEN_QUERY)
        zero_hidden_rows(grad_outs, queries, count, HIDDEN_QUERY)
    pending_scores = start_product(held.k, queries.ring, count, CONFIG)
    wait_full(grad_outs, count)
    if CONFIG.with_dk:
        pending_grads = start_product(held.v, grad_outs, count, CONFIG)

    options, pairs = operands.logit_options, locate_pairs(job, tile, True, GROUP, CONFIG)
    pair_bias = load_bias(options.bias, pairs, CONFIG)
    scores, column_bias = await_scores(pending_scores, 0 if held.v is None else len(held.v.parts), tile, CONFIG)
    row_bias = held.bias if CONFIG.resident_bias else None
    logits = tile_logits(scores, options, row_bias, column_bias, pair_bias, tile, MASKED, GROUP, CONFIG)
    if MASKED:
        logits = gl.where(is_visible(tile, operands.window, True, GROUP, CONFIG), logits, float("-inf"))
    weights = gl.exp2(logits)

    key_sums, for_dv, for_dk = sums.grad_logits, None, None
    if options.softcap is not None and CONFIG.with_dv:  # Otherwise later, when the registers of dP are free.
        for_dv = as_operand(drop(weights, options.dropout, pairs), grad_outs.buffers.dtype, sums.dv[0])
    if CONFIG.with_dk:
        weights = through_softcap(weights, scores, options)
        if EARLY_DELTA:
            delta = streamed_data(queries, count, DELTA)
        pin_next_wait(grad_outs, count)
        grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grads, weights])
        if not EARLY_DELTA:
            delta = streamed_data(queries, count, DELTA)
        grad_logits = logits_gradient(weights, through_dropout(grad_weights, options, pairs), delta[None, :])
        key_sums += partial_sums(grad_logits)
        for_dk = as_operand(grad_logits, grad_outs.buffers.dtype, sums.dk[0])
    if options.softcap is None and CONFIG.with_dv:
        for_dv = as_operand(drop(weights, options.dropout, pairs), grad_outs.buffers.dtype, sums.dv[0])
    if CONFIG.with_dq:
        share_grad_logits(operands.dq, count, for_dk, tile, held.all_real, GROUP)
        # The last step's, so that the warpgroups need not keep in step. A job's first step has none, but wastes a
        # product all the same, since ptxas would serialise matmuls that start under a branch.
        previous = gl.maximum(count - 1, held.first_count)
        pending_piece = start_piece(operands.dq, previous, held.k, GROUP, CONFIG)
    pending = start_adding(sums.dv, for_dv, grad_outs, count) + start_adding(sums.dk, for_dk, queries.ring, count)
    if CONFIG.with_dq:
        piece = warpgroup_mma_wait(len(pending), deps=[pending_piece])
        if count > held.first_count:
            hand_over_piece(operands.dq, previous, piece, GROUP)
    totals = await_totals(pending, ((for_dv,) if CONFIG.with_dv else ()) + ((for_dk,) if CONFIG.with_dk else ()))[0]
    release(queries.ring, count, ONLY_ASYNC=True)
    release(grad_outs, count, ONLY_ASYNC=True)
    return _Sums(totals[len(sums.dv) :], totals[: len(sums.dv)], key_sums)


@gluon.jit
def _store_gradients(
    operands: DkdvOperands,
    job: Job,
    dk: gl.tuple,
    dv: gl.tuple,
    live: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    dk = [part * operands.logit_options.scale for part in dk]
    dv = [rescale_kept(part, operands.logit_options.dropout) for part in dv]
    if operands.entries is not None and job.splits > 1:
        ENTRY_WIDTH: gl.constexpr = CONFIG.key_width + CONFIG.value_width
        store_split_result(operands.entries, job, dk, live, GROUP, ENTRY_WIDTH)
        store_split_result(operands.entries + CONFIG.key_width, job, dv, live, GROUP, ENTRY_WIDTH)
    else:
        key_head = job.head // operands.group
        store_result(
            head_of(operands.dk, job.batch, key_head, job.token, CONFIG), job, dk, live, GROUP, CONFIG.key_size
        )
        store_result(
            head_of(operands.dv, job.batch, key_head, job.token, CONFIG), job, dv, live, GROUP, CONFIG.value_size
        )


@gluon.jit
def backward_dkdv(
    queues: Queues, operands: DkdvOperands, save_columns: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Values are resident only if the launch gives dk."""
    gl.static_assert(CONFIG.streamed_bias, "the queries' bias holds their log-sum-exp")
    jobs, keys = queues.jobs, queues.resident[0]
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        dk = zero_totals(queues.first.ring, CONFIG.key_columns if CONFIG.with_dk else 0)
        dv = zero_totals(queues.second, CONFIG.value_columns if CONFIG.with_dv else 0)
        if job.loaded != 0:
            k = take_resident(keys, 2 * key_count + GROUP, CONFIG.key_columns, CONFIG)
            v = (
                take_resident(queues.resident[1], 2 * key_count + GROUP, CONFIG.value_columns, CONFIG)
                if CONFIG.with_dk
                else None
            )
            all_real = not has_hidden(own_positions(jobs, job_count, GROUP), HIDDEN_KEY)
            if CONFIG.with_dq and not all_real:
                rewrite(keys, k.count, zero_rows, (own_positions(jobs, job_count, GROUP), HIDDEN_KEY))
            for member in range(job.members):
                if member > 0:
                    release(jobs.ring, job_count)
                    job_count += 1
                job = read_job(jobs, job_count)
                held = _Keys(k, v, resident_data(jobs, job_count, BIAS, GROUP, CONFIG), all_real, count)
                sums = _Sums(dk, dv, no_partial_sums())
                if job.tiles > 0:
                    for index in range(masked_tiles(job)):
                        sums = _step(sums, held, queues, operands, job, job_count, count + index, True, GROUP, CONFIG)
                    for tile in range(count + job.masked_tiles, count + job.tiles):
                        sums = _step(sums, held, queues, operands, job, job_count, tile, False, GROUP, CONFIG)
                    if CONFIG.with_dq:
                        last = count + job.tiles - 1
                        piece = warpgroup_mma_wait(0, deps=[start_piece(operands.dq, last, k, GROUP, CONFIG)])
                        hand_over_piece(operands.dq, last, piece, GROUP)
                count += job.tiles
                dk, dv = sums.dk, sums.dv
                if save_columns is not None and CONFIG.with_dk:
                    key_sums = resident_data(jobs, job_count, DELTA, GROUP, CONFIG) + row_sums(sums.grad_logits, CONFIG)
                    key_sums = gl.where(resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_KEY, key_sums, 0.0)
                    rows = resident_rows(GROUP, CONFIG)
                    save_columns(operands.destination, read_job(jobs, job_count), rows, key_sums, GROUP)
            drop_resident(k, CONFIG)
            if CONFIG.with_dk:
                drop_resident(v, CONFIG)
            if CONFIG.with_dq:
                release(keys, 2 * key_count + 1 - GROUP)  # The other warpgroup's, which this one has read too.
            key_count += 1

        job = read_job(jobs, job_count)
        live = resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_KEY
        release(jobs.ring, job_count)
        _store_gradients(operands, job, dk, dv, live, GROUP, CONFIG)
        job_count += 1
        job = read_job(jobs, job_count)
