"""`forward.py` for Hopper. `queues_sm90.py` describes the design, and this is its scorer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.softmax import NO_LOGIT, advance_softmax, finish_rows, start_from_sinks
from ..._common.attention.splits import Partials, store_statistics
from ..._common.layouts import result_layout
from ..._common.rings import publish, release, wait_full
from .loader_sm90 import load_jobs
from .operands import UNSPECIALIZED, Table, View, in_pool, load_indices
from .products_sm90 import ADDER_REGISTERS, add_keys, end_job, put_weights, start_products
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
    queries: Tokens,
    keys: Tokens,
    weights: Weights,
    work: Work,
    sinks: gl.tensor | None,
    lse: gl.tensor,
    partials: Partials,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.block_keys
    LAYOUT: gl.constexpr = result_layout(STEP)
    job_count, count, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = find_job(work, number, CONFIG)
        heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))
        row_sum = gl.zeros([HEADS], gl.float32, gl.SliceLayout(1, LAYOUT))
        row_max = row_sum + NO_LOGIT
        if sinks is not None:
            row_max, row_sum = start_from_sinks(sinks, gl.minimum(heads, CONFIG.heads - 1), job.split)
        wait_full(queries.ring, job_count)
        for tile in range(job.tiles):
            columns = (job.first_tile + tile) * STEP + gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))
            slots, left = load_indices(work.indices, job.query, columns, work.picks), resident_parts(queries, count)
            wait_full(keys.ring, count)
            pending = start_products(left, parts_of(keys, count))
            logits = warpgroup_mma_wait(0, deps=[pending]) * (scale * LOG2_E)
            logits = gl.where(in_pool(slots, work.pool_rows)[None, :], logits, float("-inf"))
            exact_weights, rescale, row_max = advance_softmax(row_max, logits)
            put_weights(weights, sent, exact_weights, rescale)
            publish(weights.ring, sent)
            row_sum = row_sum * rescale + gl.sum(exact_weights, 1)
            count += 1
            sent += 1
        release(queries.ring, job_count, ONLY_ASYNC=True)
        job_count += 1

        finished = finish_rows(row_max, row_sum, True)
        end_job(weights, sent, gl.where(work.splits > 1, 1.0, gl.where(finished.live, finished.factor, 0.0)))
        sent += 1
        rows, exists = job.query * CONFIG.heads + heads, heads < CONFIG.heads
        if work.splits > 1:
            store_statistics(partials, rows * work.splits + job.split, exists, row_max, row_sum)
        else:
            gl.store(lse + rows, gl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf")), exists)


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
    work, weights = Work(indices, pool_rows, picks, splits, jobs), make_weights(q, CONFIG.block_keys)
    queries, keys = make_heads(q, CONFIG.rest_size, 1), make_keys(q, pool, 2, CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (load_jobs, ((queries,), keys, work, (q,), pool, CONFIG)),
            (_score, (queries, keys, weights, work, sinks, lse, partials, scale, CONFIG)),
            (add_keys, (keys.ring, weights, work, out, partials.out, 2 * HALF, 0, CONFIG)),
            (add_keys, (keys.ring, weights, work, out, partials.out, 2 * HALF, 1, CONFIG)),
        ],
        [4, 4, 4],
        [CONFIG.scorer_registers, ADDER_REGISTERS, ADDER_REGISTERS],
    )
