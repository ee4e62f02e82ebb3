"""The Hopper kernel that holds keys and streams queries: grad_k and grad_v. `sm90/` does the arithmetic.

A job is one block of keys and one query head.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.sm90.backward_dkdv import grad_keys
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
from .blocks import BLOCK, LSE, PREFIX, PREFIX_LOW, ROW_FIELDS, SUFFIX, SUM_FIELDS, field, sequence_fields


@gluon.jit
def _stream_queries(
    queues: Queues,
    count: gl.tensor,
    streamed: gl.tuple,
    batch: gl.tensor,
    head: gl.tensor,
    origin: gl.tensor,
    block: blocks.Block,
    queries: blocks.QueryRange,
    sums: blocks.Fields,
    row_terms: blocks.Fields,
    STEP: gl.constexpr,
) -> None:
    block_stop = (block.number + 1) * BLOCK
    for index in range(queries.head_tiles + queries.tail_tiles):
        position = gl.where(
            index < queries.head_tiles,
            queries.head_start + index * STEP,
            queries.whole_stop + (index - queries.head_tiles) * STEP,
        )
        rows = position + loader_range(STEP)
        begin_tile(queues, count, streamed, batch, head, origin + position)
        in_q = (rows < block.length) & (origin + rows >= 0)
        if position < block_stop:
            coarse = gl.load(field(sums, PREFIX) + rows)
            bias = gl.load(field(sums, PREFIX_LOW) + rows) - gl.load(field(sums, LSE) + rows)
        else:
            # The keys bring minus their PREFIX, which their block's total turns into their SUFFIX.
            coarse = gl.load(field(sums, PREFIX) + block_stop - 1) + gl.zeros_like(rows).to(gl.float32)
            bias = gl.load(field(row_terms, blocks.SHIFT) + rows) + gl.load(field(sums, PREFIX_LOW) + block_stop - 1)
            bias += blocks.totals_between(sums, block_stop, position, loader_range(32))
        put_term(queues.first, count, POSITION, gl.where(in_q, rows, HIDDEN_QUERY))
        put_term(queues.first, count, COARSE, coarse)
        put_term(queues.first, count, BIAS, bias)
        put_term(queues.first, count, DELTA, gl.load(field(row_terms, blocks.DELTA) + rows))
        end_tile(queues, count, streamed, batch, head, origin + position)
        count += 1

    whole_start = gl.where(queries.whole_start < queries.whole_stop, queries.whole_start, 0)
    between = blocks.totals_between(sums, block_stop, whole_start, loader_range(32))
    for position in range(queries.whole_start, queries.whole_stop, STEP):
        rows = position + loader_range(STEP)
        shift, delta = gl.load(field(row_terms, blocks.SHIFT) + rows), gl.load(field(row_terms, blocks.DELTA) + rows)
        total = blocks.total_if_block_ends(sums, position + STEP)
        begin_tile(queues, count, streamed, batch, head, origin + position)
        put_term(queues.first, count, BIAS, shift + between)
        put_term(queues.first, count, DELTA, delta)
        end_tile(queues, count, streamed, batch, head, origin + position)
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
    all_rows: gl.tensor,
    sizes: gl.tuple,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    jobs = queues.jobs
    batch_heads, heads, group, slots, first_query, window, wave = sizes
    batch_key_heads = batch_heads // group
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(schedule, batch_key_heads * slots, SETUP)
    while work < batch_key_heads * slots:
        batch_key_head, slot = assign_work(work, batch_key_heads, slots, wave)
        batch, first_head = batch_key_head * group // heads, batch_key_head * group % heads
        place = blocks.load_block(plan, batch_key_head * group, slot, slots)
        start, origin = place.number * BLOCK, place.origin - first_query
        if start < place.length:
            token = place.origin + start
            load_resident(queues, key_count, resident, batch, first_head // group, token)
            key_count += 1
            for head in range(first_head, first_head + group):
                block = blocks.load_block(plan, batch * heads + head, slot, slots)
                sums = sequence_fields(all_sums, batch * heads + head, slot - place.number, slots, SUM_FIELDS, BLOCK)
                terms = sequence_fields(all_rows, batch * heads + head, slot - place.number, slots, ROW_FIELDS, BLOCK)
                queries = blocks.query_range(block, start, origin, window, SPEC)
                masked_steps = queries.head_tiles + queries.tail_tiles
                steps = masked_steps + (queries.whole_stop - queries.whole_start) // SETUP.step
                columns = start + loader_range(BLOCK)
                real = place.real & (columns < place.length)
                suffix, prefix = gl.load(field(sums, SUFFIX) + columns), gl.load(field(sums, PREFIX) + columns)
                prefix_low = gl.load(field(sums, PREFIX_LOW) + columns)
                row_sum = gl.load(field(terms, blocks.ROW_SUM) + columns, origin + columns >= 0, 0.0)

                wait_free(jobs.ring, job_count)
                put_term(jobs, job_count, POSITION, gl.where(real, columns, HIDDEN_KEY))
                put_term(jobs, job_count, BIAS, suffix)
                put_term(jobs, job_count, COARSE, -prefix)
                put_term(jobs, job_count, FINE, -prefix_low)
                put_term(jobs, job_count, DELTA, -row_sum)
                job = Job(steps, masked_steps, True, batch, head, token, 0, place.length - start, slot, work)
                post_job(jobs, job_count, job)
                _stream_queries(queues, count, streamed, batch, head, origin, block, queries, sums, terms, SETUP.step)
                job_count, count = job_count + 1, count + steps
        work = next_work(schedule, batch_key_heads * slots, SETUP)
    post_stop(jobs, job_count)


@gluon.jit
def _save_balance(saved: gl.tuple, job: Job, rows: gl.tensor, balance: gl.tensor, GROUP: gl.constexpr) -> None:
    all_rows, tile_balance, heads, slots = saved
    batch_head = job.batch * heads + job.head
    row_terms = sequence_fields(all_rows, batch_head, job.place, slots, ROW_FIELDS, BLOCK)
    gl.store(field(row_terms, blocks.BALANCE) + rows, balance)
    gl.store(tile_balance + (batch_head.to(gl.int64) * slots + job.place) * 2 + GROUP, gl.sum(balance, 0))


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "slots", "first_query", "window", "wave"])
def grad_keys_kernel_sm90(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad_k: gl.tuple,
    grad_v: gl.tuple,
    schedule: gl.tensor,
    all_sums: gl.tensor,
    plan: gl.tensor,
    all_rows: gl.tensor,
    tile_balance: gl.tensor,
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
    queues = make_queues((k, v), (q, grad_out), SETUP)
    operands = (grad_k, grad_v, group, scale, window, (all_rows, tile_balance, heads, slots))
    gl.warp_specialize(
        [
            (grad_keys, (queues, operands, gl.constexpr(_save_balance), 0, SPEC, SETUP)),
            (grad_keys, (queues, operands, gl.constexpr(_save_balance), 1, SPEC, SETUP)),
            (_load, (queues, (k, v), (q, grad_out), schedule, all_sums, plan, all_rows, sizes, SPEC, SETUP)),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )
