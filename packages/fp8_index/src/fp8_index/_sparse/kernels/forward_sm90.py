"""`forward.py` for Hopper. One program stays on each multiprocessor, and takes jobs of 64 heads in rotation.

A job's result alone fills half of the registers, so four warpgroups have a task each. The *loader* gathers keys. The
*scorer* multiplies them by the queries and runs the softmax. Two *adders* each sum half of the values' features. The
scorer sends them each tile's weights with a factor for what they have so far, and a last factor that ends the job.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.softmax import NO_LOGIT, advance_softmax, finish_rows, start_from_sinks
from ..._common.attention.splits import Partials, store_statistics
from ..._common.rings import buffer, publish, release, stage, wait_free, wait_full
from .loader_sm90 import load_jobs
from .operands import UNSPECIALIZED, Table, View, in_pool, load_indices
from .queues_sm90 import HALF, Queues, Work, find_job, make_queues, parts_of

# ptxas refuses a wider matmul in a kernel whose threads start with 128 registers.
_QUARTER = gl.constexpr(128)
_ADDER_REGISTERS = gl.constexpr(160)


class _Results(NamedTuple):
    out: gl.tensor
    lse: gl.tensor
    partials: Partials


@gluon.constexpr_function
def _result_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _score(
    queues: Queues, work: Work, sinks: gl.tensor | None, results: _Results, scale: gl.tensor, CONFIG: gl.constexpr
) -> None:
    HEADS: gl.constexpr = CONFIG.block_heads
    STEP: gl.constexpr = CONFIG.block_keys
    LAYOUT: gl.constexpr = _result_layout(STEP)
    keys, weights = queues.keys.ring, queues.weights
    job_count, count, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = find_job(work, number, CONFIG)
        heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))
        row_sum = gl.zeros([HEADS], gl.float32, gl.SliceLayout(1, LAYOUT))
        row_max = row_sum + NO_LOGIT
        if sinks is not None:
            row_max, row_sum = start_from_sinks(sinks, gl.minimum(heads, CONFIG.heads - 1), job.split)
        wait_full(queues.queries.ring, job_count)
        if CONFIG.in_registers:
            held = (parts_of(queues.queries, job_count)[0].load(gl.DotOperandLayout(0, LAYOUT, 2)),)
        for tile in range(job.first_tile, job.first_tile + job.tiles):
            slots = load_indices(
                work.indices, job.query, tile * STEP + gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT)), work.picks
            )
            # A count that seems to vary keeps Triton from holding the queries' matmul descriptors in registers.
            left, right = parts_of(queues.queries, job_count + (count >> 31)), parts_of(queues.keys, count)
            if CONFIG.in_registers:
                left = held + left[1:]
            wait_full(keys, count)
            pending = gl.zeros([HEADS, STEP], gl.float32, LAYOUT)
            for part in gl.static_range(len(left)):
                pending = warpgroup_mma(
                    left[part], right[part].permute((1, 0)), pending, use_acc=part > 0, is_async=True
                )
            logits = warpgroup_mma_wait(0, deps=[pending]) * (scale * LOG2_E)
            logits = gl.where(in_pool(slots, work.pool_rows)[None, :], logits, float("-inf"))
            exact_weights, rescale, row_max = advance_softmax(row_max, logits)
            wait_free(weights, sent)
            buffer(weights, sent).store(exact_weights.to(weights.buffers.dtype))
            queues.factors.index(stage(weights, sent)).store(rescale)
            publish(weights, sent)
            row_sum = row_sum * rescale + gl.sum(exact_weights, 1)
            count += 1
            sent += 1
        release(queues.queries.ring, job_count, ONLY_ASYNC=True)
        job_count += 1

        finished = finish_rows(row_max, row_sum, True)
        wait_free(weights, sent)
        factors = gl.where(work.splits > 1, 1.0, gl.where(finished.live, finished.factor, 0.0))
        queues.factors.index(stage(weights, sent)).store(factors)
        publish(weights, sent, ONLY_ASYNC=True)
        sent += 1
        rows, exists = job.query * CONFIG.heads + heads, heads < CONFIG.heads
        if work.splits > 1:
            store_statistics(results.partials, rows * work.splits + job.split, exists, row_max, row_sum)
        else:
            gl.store(results.lse + rows, gl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf")), exists)


@gluon.jit
def _rescaled(totals: gl.tuple, queues: Queues, sent: gl.tensor) -> gl.tuple:
    wait_full(queues.weights, sent)
    factors = queues.factors.index(stage(queues.weights, sent)).load(gl.SliceLayout(1, totals[0].type.layout))
    return totals[0] * factors[:, None], totals[1] * factors[:, None]


@gluon.jit
def _add(queues: Queues, work: Work, results: _Results, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    HEADS: gl.constexpr = CONFIG.block_heads
    LAYOUT: gl.constexpr = _result_layout(_QUARTER)
    keys, weights, count, sent = queues.keys.ring, queues.weights, gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        totals = gl.zeros([HEADS, _QUARTER], gl.float32, LAYOUT), gl.zeros([HEADS, _QUARTER], gl.float32, LAYOUT)
        for _ in range(find_job(work, number, CONFIG).tiles):
            totals = _rescaled(
                totals, queues, sent
            )  # The scorer has then waited for these keys, and is done with them.
            left, values = buffer(weights, sent), buffer(keys, count, GROUP)
            lower = warpgroup_mma(left, values.slice(0, _QUARTER, 1), totals[0], is_async=True)
            upper = warpgroup_mma(left, values.slice(_QUARTER, _QUARTER, 1), totals[1], is_async=True)
            totals = warpgroup_mma_wait(0, deps=[lower, upper])
            release(keys, count, ONLY_ASYNC=True)
            release(weights, sent, ONLY_ASYNC=True)
            count += 1
            sent += 1
        totals = _rescaled(totals, queues, sent)
        release(weights, sent, ONLY_ASYNC=True)
        sent += 1

        job = find_job(work, number, CONFIG)
        heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
        starts = ((job.query * CONFIG.heads + heads) * work.splits + job.split) * (2 * HALF) + GROUP * HALF
        for part in gl.static_range(2):
            features, exists = gl.arange(0, _QUARTER, gl.SliceLayout(0, LAYOUT)) + part * _QUARTER, heads < CONFIG.heads
            if work.splits > 1:
                gl.store(results.partials.out + starts + features[None, :], totals[part], exists)
            else:
                gl.store(
                    results.out + starts + features[None, :], totals[part].to(results.out.dtype.element_ty), exists
                )


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "splits", "jobs"])
def forward_kernel_sm90(
    q: View,
    pool: View,
    indices: Table,
    sinks: gl.tensor | None,
    out: gl.tensor,
    lse: gl.tensor,
    partials: Partials,
    pool_rows: gl.tensor,
    picks: gl.tensor,
    splits: gl.tensor,
    scale: gl.tensor,
    jobs: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    work, results = Work(indices, pool_rows, picks, splits, jobs), _Results(out, lse, partials)
    queues = make_queues(q, pool, CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (load_jobs, (queues, work, q, pool, CONFIG)),
            (_score, (queues, work, sinks, results, scale, CONFIG)),
            (_add, (queues, work, results, 0, CONFIG)),
            (_add, (queues, work, results, 1, CONFIG)),
        ],
        [4, 4, 4],
        [CONFIG.scorer_registers, _ADDER_REGISTERS, _ADDER_REGISTERS],
    )
