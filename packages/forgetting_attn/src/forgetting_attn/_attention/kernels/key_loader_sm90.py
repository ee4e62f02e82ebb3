"""The loader warp of the two Hopper kernels that hold queries and stream keys.

A job is one block of queries, and its share of the keys if there are several splits. The loader sends the masked tiles,
then the whole ones backwards from the diagonal, and adds the totals of the blocks that it has passed to the keys' bias.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.attention.schedule import Schedule, assign_work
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
from ..._common.attention.sm90.queues import Queues, begin_tile, end_tile, load_resident
from ..._common.attention.splits import locate_split
from ..._common.rings import wait_free
from . import blocks
from .blocks import (
    BLOCK,
    LSE,
    PREFIX,
    PREFIX_LOW,
    SUFFIX,
    SUM_FIELDS,
    Sizes,
    field,
    sequence_fields,
)


class Sources(NamedTuple):
    sizes: Sizes
    wave: gl.tensor
    crowded: gl.tensor
    tokens: gl.tensor
    splits: gl.tensor
    schedule: Schedule
    all_sums: gl.tensor
    plan: gl.tensor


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
    nearer = blocks.totals_of_nearer_splits(sums, keys, loader_range(128))
    between = nearer
    if keys.edge_tiles > 0:
        start, stop = gl.cdiv(keys.whole_start, BLOCK) * BLOCK, gl.cdiv(keys.whole_stop, BLOCK) * BLOCK
        between += blocks.totals_between(sums, start, stop, loader_range(32))
    for index in range(keys.masked_tiles):
        position = blocks.masked_tile_start(keys, index, STEP)
        columns = position + loader_range(STEP)
        begin_tile(queues, count, streamed, batch, key_head, block.origin + position)
        high, low = blocks.masked_tile_key_bias(sums, columns, between, position >= keys.diagonal_start)
        between += blocks.total_if_block_starts(sums, position)
        put_token_data(queues.first, count, POSITION, gl.where(columns < block.length, columns, HIDDEN_KEY))
        put_token_data(queues.first, count, COARSE, high)
        put_token_data(queues.first, count, BIAS, low)
        end_tile(queues, count, streamed, batch, key_head, block.origin + position)
        count += 1

    between = nearer
    for index in range((keys.whole_stop - keys.whole_start) // STEP):
        position = keys.whole_stop - (index + 1) * STEP
        suffix = gl.load(field(sums, SUFFIX) + position + loader_range(STEP))
        total = blocks.total_if_block_starts(sums, position)
        begin_tile(queues, count, streamed, batch, key_head, block.origin + position)
        put_token_data(queues.first, count, BIAS, suffix + between)
        end_tile(queues, count, streamed, batch, key_head, block.origin + position)
        between += total
        count += 1


@gluon.jit
def load_keys(queues: Queues, sources: Sources, resident: gl.tuple, streamed: gl.tuple, CONFIG: gl.constexpr) -> None:
    gl.static_assert(BLOCK == RESIDENT, "a job is one block")
    BACKWARD: gl.constexpr = len(resident) == 2
    jobs = queues.jobs
    batch_heads, heads, group, slots, first_query, window = sources.sizes
    tiles = blocks.slots_to_visit(sources.plan, slots, sources.crowded) - first_query // BLOCK
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    splits = sources.splits
    total = batch_heads * tiles * splits
    work = first_work(sources.schedule, total)
    while work < total:
        batch_head, tile = assign_work(work // splits, batch_heads, tiles, sources.wave)
        slot = first_query // BLOCK + tiles - 1 - tile
        block = blocks.load_block(sources.plan, batch_head, slot, slots)
        start = block.number * BLOCK
        if start < block.length:
            batch, head, token = batch_head // heads, batch_head % heads, block.origin + start - first_query
            keys = blocks.key_range(block, start, first_query, window, CONFIG)
            keys = blocks.share_of_keys(keys, work % splits, splits, CONFIG.block_streamed, True)
            steps = keys.masked_tiles + (keys.whole_stop - keys.whole_start) // CONFIG.block_streamed
            sums = sequence_fields(sources.all_sums, batch_head, slot - block.number, slots, SUM_FIELDS, BLOCK)
            rows = start + loader_range(BLOCK)
            prefix, prefix_low = gl.load(field(sums, PREFIX) + rows), gl.load(field(sums, PREFIX_LOW) + rows)
            lse = gl.load(field(sums, LSE) + rows) if BACKWARD else 0.0
            real = block.real & (rows < block.length) & (block.origin + rows >= first_query)

            if steps > 0:
                load_resident(queues, query_count, resident, batch, head, token)
                query_count += 1
            wait_free(jobs.ring, job_count)
            put_token_data(jobs, job_count, POSITION, gl.where(real, rows, HIDDEN_QUERY))
            put_token_data(jobs, job_count, BIAS, prefix - lse)
            put_token_data(jobs, job_count, COARSE, prefix)
            put_token_data(jobs, job_count, FINE, prefix_low - lse)
            if BACKWARD:
                put_token_data(jobs, job_count, DELTA, gl.zeros_like(prefix))
            split = locate_split(work % splits, splits, batch, token, head, sources.tokens, heads)
            of_rows = (batch, head, token, -token, block.length - start, slot)
            post_job(jobs, job_count, Job(steps, keys.masked_tiles, steps > 0, *of_rows, work, 1, *split))
            _stream_keys(queues, count, streamed, batch, head // group, block, keys, sums, CONFIG.block_streamed)
            job_count, count = job_count + 1, count + steps
        work = next_work(sources.schedule, work, total)
    post_stop(jobs, job_count)
