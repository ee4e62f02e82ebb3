"""`backward_dkdv.py` for Hopper. `_common/attention/sm90` does the arithmetic.

A job is one block of keys and one query head. Several splits share out the heads of a group.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions
from ..._common.attention.schedule import Schedule, assign_work
from ..._common.attention.sm90.backward_dkdv import DkdvOperands, backward_dkdv
from ..._common.attention.sm90.claims import first_work, next_work
from ..._common.attention.sm90.jobs import (
    BIAS,
    COARSE,
    DELTA,
    FINE,
    HIDDEN_KEY,
    HIDDEN_QUERY,
    POSITION,
    RESIDENT,
    Job,
    loader_range,
    post_job,
    post_stop,
    put_token_data,
)
from ..._common.attention.sm90.queues import Queues, begin_tile, end_tile, load_resident, make_queues
from ..._common.attention.splits import locate_split, share_of_group
from ..._common.attention.tiles import View
from ..._common.rings import wait_free
from . import blocks
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    ROW_FIELDS,
    SUFFIX,
    SUM_FIELDS,
    UNSPECIALIZED,
    Sizes,
    field,
    sequence_fields,
)


class _Sources(NamedTuple):
    sizes: Sizes
    wave: gl.tensor
    crowded: gl.tensor
    tokens: gl.tensor
    splits: gl.tensor
    schedule: Schedule
    all_sums: gl.tensor
    plan: gl.tensor
    all_rows: gl.tensor


class _Destination(NamedTuple):
    all_rows: gl.tensor
    tile_balance: gl.tensor
    heads: gl.tensor
    slots: gl.tensor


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
    row_data: blocks.Fields,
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
            bias = gl.load(field(row_data, blocks.SHIFT) + rows) + gl.load(field(sums, PREFIX_LOW) + block_stop - 1)
            bias += blocks.totals_between(sums, block_stop, position, loader_range(32))
        put_token_data(queues.first, count, POSITION, gl.where(in_q, rows, HIDDEN_QUERY))
        put_token_data(queues.first, count, COARSE, coarse)
        put_token_data(queues.first, count, BIAS, bias)
        put_token_data(queues.first, count, DELTA, gl.load(field(row_data, blocks.DELTA) + rows))
        end_tile(queues, count, streamed, batch, head, origin + position)
        count += 1

    whole_start = gl.where(queries.whole_start < queries.whole_stop, queries.whole_start, 0)
    between = blocks.totals_between(sums, block_stop, whole_start, loader_range(32))
    for position in range(queries.whole_start, queries.whole_stop, STEP):
        rows = position + loader_range(STEP)
        shift, delta = gl.load(field(row_data, blocks.SHIFT) + rows), gl.load(field(row_data, blocks.DELTA) + rows)
        total = blocks.total_if_block_ends(sums, position + STEP)
        begin_tile(queues, count, streamed, batch, head, origin + position)
        put_token_data(queues.first, count, BIAS, shift + between)
        put_token_data(queues.first, count, DELTA, delta)
        end_tile(queues, count, streamed, batch, head, origin + position)
        between += total
        count += 1


@gluon.jit
def _load_queries(
    queues: Queues, sources: _Sources, resident: gl.tuple, streamed: gl.tuple, CONFIG: gl.constexpr
) -> None:
    gl.static_assert(BLOCK == RESIDENT, "a job is one block")
    jobs = queues.jobs
    batch_heads, heads, group, slots, first_query, window = sources.sizes
    batch_key_heads, tiles = batch_heads // group, blocks.slots_to_visit(sources.plan, slots, sources.crowded)
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    splits = sources.splits
    total = batch_key_heads * tiles * splits
    work = first_work(sources.schedule, total)
    while work < total:
        batch_key_head, slot = assign_work(work // splits, batch_key_heads, tiles, sources.wave)
        batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
        place = blocks.load_block(sources.plan, batch_key_head * group, slot, slots)
        start, origin = place.number * BLOCK, place.origin - first_query
        if start < place.length:
            token = place.origin + start
            load_resident(queues, key_count, resident, batch, key_head, token)
            key_count += 1
            split = locate_split(work % splits, splits, batch, token, key_head, sources.tokens, heads // group)
            first_member, members, _share, _shares = share_of_group(group, split.number, splits)
            first_head = key_head * group + first_member
            for head in range(first_head, first_head + members):
                block = blocks.load_block(sources.plan, batch * heads + head, slot, slots)
                sums = sequence_fields(
                    sources.all_sums, batch * heads + head, slot - place.number, slots, SUM_FIELDS, BLOCK
                )
                data = sequence_fields(
                    sources.all_rows, batch * heads + head, slot - place.number, slots, ROW_FIELDS, BLOCK
                )
                queries = blocks.query_range(block, start, origin, window, CONFIG)
                masked_steps = queries.head_tiles + queries.tail_tiles
                steps = masked_steps + (queries.whole_stop - queries.whole_start) // CONFIG.block_streamed
                columns = start + loader_range(BLOCK)
                real = place.real & (columns < place.length)
                suffix, prefix = gl.load(field(sums, SUFFIX) + columns), gl.load(field(sums, PREFIX) + columns)
                prefix_low = gl.load(field(sums, PREFIX_LOW) + columns)
                row_sum = gl.load(field(data, blocks.ROW_SUM) + columns, origin + columns >= 0, 0.0)

                wait_free(jobs.ring, job_count)
                put_token_data(jobs, job_count, POSITION, gl.where(real, columns, HIDDEN_KEY))
                put_token_data(jobs, job_count, BIAS, suffix)
                put_token_data(jobs, job_count, COARSE, -prefix)
                put_token_data(jobs, job_count, FINE, -prefix_low)
                put_token_data(jobs, job_count, DELTA, -row_sum)
                of_rows = (batch, head, token, 0, place.length - start, slot)
                post_job(jobs, job_count, Job(steps, masked_steps, True, *of_rows, work, members, *split))
                _stream_queries(
                    queues, count, streamed, batch, head, origin, block, queries, sums, data, CONFIG.block_streamed
                )
                job_count, count = job_count + 1, count + steps
        work = next_work(sources.schedule, work, total)
    post_stop(jobs, job_count)


@gluon.jit
def _save_balance(
    destination: _Destination, job: Job, rows: gl.tensor, balance: gl.tensor, GROUP: gl.constexpr
) -> None:
    """Each warpgroup's half of the block counts as a tile."""
    batch_head, slots = job.batch * destination.heads + job.head, destination.slots
    row_data = sequence_fields(destination.all_rows, batch_head, job.place, slots, ROW_FIELDS, BLOCK)
    gl.store(field(row_data, blocks.BALANCE) + rows, balance)
    gl.store(destination.tile_balance + (batch_head.to(gl.int64) * slots + job.place) * 2 + GROUP, gl.sum(balance, 0))


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def backward_dkdv_kernel_sm90(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    dk: View,
    dv: View,
    schedule: Schedule,
    all_sums: gl.tensor,
    plan: gl.tensor,
    all_rows: gl.tensor,
    tile_balance: gl.tensor,
    entries: gl.tensor,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    slots: gl.tensor,
    first_query: gl.tensor,
    window: gl.tensor,
    wave: gl.tensor,
    crowded: gl.tensor,
    tokens: gl.tensor,
    splits: gl.tensor,
    logit_options: LogitOptions,
    CONFIG: gl.constexpr,
) -> None:
    sizes = Sizes(batch_heads, heads, group, slots, first_query, window)
    destination = _Destination(all_rows, tile_balance, heads, slots)
    operands = DkdvOperands(dk, dv, group, logit_options, window, destination, entries, None)
    sources = _Sources(sizes, wave, crowded, tokens, splits, schedule, all_sums, plan, all_rows)
    resident, streamed = (k, v) if CONFIG.with_dk else (k,), (q, grad_out)
    queues = make_queues(resident, streamed, CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (backward_dkdv, (queues, operands, gl.constexpr(_save_balance), 0, CONFIG)),
            (backward_dkdv, (queues, operands, gl.constexpr(_save_balance), 1, CONFIG)),
            (_load_queries, (queues, sources, resident, streamed, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
