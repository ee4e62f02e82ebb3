"""The Hopper kernels that hold queries and stream keys: the forward pass and grad_q. `sm90/` does the arithmetic.

A job is one block of queries. The loader sends the masked tiles, then the whole ones backwards from the diagonal, and
adds the totals of the blocks that it has passed to the keys' terms.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.sm90.backward_dq import grad_queries
from ..._common.attention.sm90.forward import attend
from ..._common.attention.sm90.jobs import (
    BIAS,
    COARSE,
    DELTA,
    FINE,
    HIDDEN_KEY,
    HIDDEN_QUERY,
    POSITION,
    Job,
    loader_range,
    post_job,
    post_stop,
    put_term,
)
from ..._common.attention.sm90.queues import ALL_REGISTERS, Queues, begin_tile, end_tile, load_resident, make_queues
from ..._common.attention.sm90.rings import wait_free
from ..._common.attention.sm90.schedule import first_work, next_work
from ..._common.attention.tiles import assign_work
from . import blocks
from .blocks import BLOCK, LSE, PREFIX, PREFIX_LOW, SUFFIX, SUM_FIELDS, field, sequence_fields


@gluon.jit
def _stream_keys(
    queues: Queues,
    count: gl.tensor,
    streamed: gl.tuple,
    batch: gl.tensor,
    key_head: gl.tensor,
    block: blocks.Block,
    keys: blocks.KeyRange,
    sums: blocks.Fields,
    STEP: gl.constexpr,
) -> None:
    between = 0.0
    if (keys.edge_tiles > 0) & (keys.masked_tiles > 0):
        first_whole_block = gl.cdiv(keys.whole_start, BLOCK) * BLOCK
        between = blocks.totals_between(sums, first_whole_block, keys.diagonal_start, loader_range(32))
    for index in range(keys.masked_tiles):
        position = blocks.masked_tile_start(keys, index, STEP)
        columns = position + loader_range(STEP)
        begin_tile(queues, count, streamed, batch, key_head, block.origin + position)
        high, low = blocks.masked_tile_key_terms(sums, columns, between, position >= keys.diagonal_start)
        between += blocks.total_if_block_starts(sums, position)
        put_term(queues.first, count, POSITION, gl.where(columns < block.length, columns, HIDDEN_KEY))
        put_term(queues.first, count, COARSE, high)
        put_term(queues.first, count, BIAS, low)
        end_tile(queues, count, streamed, batch, key_head, block.origin + position)
        count += 1

    between = 0.0
    for index in range((keys.diagonal_start - keys.whole_start) // STEP):
        position = keys.diagonal_start - (index + 1) * STEP
        suffix = gl.load(field(sums, SUFFIX) + position + loader_range(STEP))
        total = blocks.total_if_block_starts(sums, position)
        begin_tile(queues, count, streamed, batch, key_head, block.origin + position)
        put_term(queues.first, count, BIAS, suffix + between)
        end_tile(queues, count, streamed, batch, key_head, block.origin + position)
        between += total
        count += 1


@gluon.jit
def _load(
    queues: Queues,
    resident: gl.tuple,
    streamed: gl.tuple,
    schedule: gl.tensor,
    all_sums: gl.tensor,
    plan: gl.tensor,
    sizes: gl.tuple,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    BACKWARD: gl.constexpr = len(resident) == 2
    jobs = queues.jobs
    batch_heads, heads, group, slots, first_query, window, wave = sizes
    tiles = slots - first_query // BLOCK
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(schedule, batch_heads * tiles, SETUP)
    while work < batch_heads * tiles:
        batch_head, tile = assign_work(work, batch_heads, tiles, wave)
        slot = slots - 1 - tile
        block = blocks.load_block(plan, batch_head, slot, slots)
        start = block.number * BLOCK
        if start < block.length:
            batch, head, token = batch_head // heads, batch_head % heads, block.origin + start - first_query
            keys = blocks.key_range(block, start, first_query, window, SPEC)
            steps = keys.masked_tiles + (keys.diagonal_start - keys.whole_start) // SETUP.step
            sums = sequence_fields(all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
            rows = start + loader_range(BLOCK)
            prefix, prefix_low = gl.load(field(sums, PREFIX) + rows), gl.load(field(sums, PREFIX_LOW) + rows)
            lse = gl.load(field(sums, LSE) + rows) if BACKWARD else 0.0
            real = block.real & (rows < block.length) & (block.origin + rows >= first_query)

            if steps > 0:
                load_resident(queues, query_count, resident, batch, head, token)
                query_count += 1
            wait_free(jobs.ring, job_count)
            put_term(jobs, job_count, POSITION, gl.where(real, rows, HIDDEN_QUERY))
            put_term(jobs, job_count, BIAS, prefix - lse)
            put_term(jobs, job_count, COARSE, prefix)
            put_term(jobs, job_count, FINE, prefix_low - lse)
            if BACKWARD:
                put_term(jobs, job_count, DELTA, gl.zeros_like(prefix))
            job = Job(steps, keys.masked_tiles, steps > 0, batch, head, token, -token, block.length - start, slot, work)
            post_job(jobs, job_count, job)
            _stream_keys(queues, count, streamed, batch, head // group, block, keys, sums, SETUP.step)
            job_count, count = job_count + 1, count + steps
        work = next_work(schedule, batch_heads * tiles, SETUP)
    post_stop(jobs, job_count)


@gluon.jit
def _save_lse(saved: gl.tuple, job: Job, rows: gl.tensor, lse: gl.tensor, live: gl.tensor) -> None:
    all_sums, heads, slots = saved
    sums = sequence_fields(all_sums, job.batch * heads + job.head, job.place, slots, SUM_FIELDS, BLOCK)
    gl.store(field(sums, LSE) + rows, gl.where(live, lse, float("inf")))


@gluon.jit
def _save_row_terms(
    saved: gl.tuple, job: Job, rows: gl.tensor, bias: gl.tensor, delta: gl.tensor, row_sum: gl.tensor
) -> None:
    all_rows, heads, slots = saved
    row_terms = sequence_fields(all_rows, job.batch * heads + job.head, job.place, slots, blocks.ROW_FIELDS, BLOCK)
    blocks.store_row_terms(row_terms, rows, bias, delta, row_sum)


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "slots", "first_query", "window", "wave"])
def forward_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tuple,
    schedule: gl.tensor,
    all_sums: gl.tensor,
    plan: gl.tensor,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    slots: gl.tensor,
    first_query: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    wave: gl.tensor,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    sizes = (batch_heads, heads, group, slots, first_query, window, wave)
    queues = make_queues((q,), (k, v), SETUP)
    operands = (out, schedule, scale, window, (all_sums, heads, slots))
    gl.warp_specialize(
        [
            (attend, (queues, operands, gl.constexpr(_save_lse), 0, SPEC, SETUP)),
            (attend, (queues, operands, gl.constexpr(_save_lse), 1, SPEC, SETUP)),
            (_load, (queues, (q,), (k, v), schedule, all_sums, plan, sizes, SPEC, SETUP)),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "slots", "first_query", "window", "wave"])
def grad_queries_kernel_sm90(
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tuple,
    grad_q: gl.tuple,
    schedule: gl.tensor,
    all_sums: gl.tensor,
    plan: gl.tensor,
    all_rows: gl.tensor,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    slots: gl.tensor,
    first_query: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    wave: gl.tensor,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    sizes = (batch_heads, heads, group, slots, first_query, window, wave)
    queues = make_queues((q, grad_out), (k, v), SETUP)
    operands = (out, grad_q, scale, window, (all_rows, heads, slots))
    gl.warp_specialize(
        [
            (grad_queries, (queues, operands, gl.constexpr(_save_row_terms), 0, SPEC, SETUP)),
            (grad_queries, (queues, operands, gl.constexpr(_save_row_terms), 1, SPEC, SETUP)),
            (_load, (queues, (q, grad_out), (k, v), schedule, all_sums, plan, sizes, SPEC, SETUP)),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )
