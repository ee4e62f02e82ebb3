"""The loader warp of the two Hopper kernels that hold queries and stream keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.attention.logits import LOG2_E
from ..._common.attention.schedule import Schedule, assign_work
from ..._common.attention.sm90.claims import first_work, next_work
from ..._common.attention.sm90.jobs import (
    ABSENT_KEY,
    ABSENT_QUERY,
    BIAS,
    DELTA,
    HIDDEN_KEY,
    HIDDEN_QUERY,
    LABEL,
    POSITION,
    RESIDENT,
    START,
    Job,
    loader_range,
    post_job,
    post_stop,
    put_token_data,
)
from ..._common.attention.sm90.queues import Queues, begin_tile, end_tile, load_resident
from ..._common.attention.splits import locate_split
from ..._common.rings import wait_free
from .pattern import key_labels, query_labels, query_positions, real_keys, real_queries
from .row_data import takes_part
from .tile_lists import Mask
from .walk import Sizes, any_tile, share_of_walk, survey_mask, walk_keys


class Sources(NamedTuple):
    sizes: Sizes
    wave: gl.tensor
    splits: gl.tensor
    schedule: Schedule
    key_mask: Mask | None
    key_lists: gl.tensor | None
    listed: gl.tensor
    query_mask: Mask | None
    lse: gl.tensor | None
    """In the backward pass, where it shows which queries take part."""
    grad_lse: gl.tensor | None


@gluon.jit
def load_keys(
    queues: Queues, sources: Sources, resident: gl.tuple, streamed: gl.tuple, SINKS: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """With SINKS, a query takes part even if it stands before every key."""
    BACKWARD: gl.constexpr = sources.lse is not None
    jobs, sizes, pattern = queues.jobs, sources.sizes, sources.sizes.pattern
    tiles = gl.cdiv(pattern.queries, RESIDENT)
    total = sizes.batch_heads * tiles * sources.splits
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(sources.schedule, total)
    while work < total:
        batch_head, tile = assign_work(work // sources.splits, sizes.batch_heads, tiles, sources.wave)
        batch, head = batch_head // sizes.heads, batch_head % sizes.heads
        start = (tiles - 1 - tile) * RESIDENT
        rows = start + loader_range(RESIDENT)
        if BACKWARD:
            offsets = (batch.to(gl.int64) * pattern.queries + rows) * sizes.heads + head
            lse = gl.load(sources.lse + offsets, rows < pattern.queries, float("-inf"))
            real = takes_part(lse, CONFIG)
        else:
            real = real_queries(pattern, sources.query_mask, batch, rows)
            if not SINKS:
                real &= query_positions(pattern, batch, rows) >= 0
        wanted = gl.max(real.to(gl.int32), 0) != 0
        survey = survey_mask(
            sources.key_mask, sources.listed, batch, pattern.keys, loader_range(256), CONFIG.block_keys
        )
        last = gl.minimum(start + RESIDENT, pattern.queries) - 1
        split = locate_split(work % sources.splits, sources.splits, batch, start, head, pattern.queries, sizes.heads)
        walk = walk_keys(sources.key_lists, survey, pattern, rows, real, start, last, wanted, CONFIG)
        walk = share_of_walk(walk, split.number, split.count)
        steps, masked_steps = walk.masked_tiles + walk.whole_tiles, gl.maximum(walk.masked_tiles, 1)

        wait_free(jobs.ring, job_count)
        positions = query_positions(pattern, batch, rows)
        if SINKS:
            positions = gl.where(positions < 0, ABSENT_QUERY, positions)
        put_token_data(jobs, job_count, POSITION, gl.where(real, positions, HIDDEN_QUERY))
        if CONFIG.labels:
            put_token_data(jobs, job_count, LABEL, query_labels(pattern, batch, rows))
        if BACKWARD:
            put_token_data(jobs, job_count, BIAS, gl.where(real, -LOG2_E * lse, float("-inf")))
            if sources.grad_lse is None:
                put_token_data(jobs, job_count, DELTA, gl.zeros_like(lse))
            else:
                put_token_data(jobs, job_count, DELTA, -gl.load(sources.grad_lse + offsets, real, 0.0))
        job = Job(steps, masked_steps, steps > 0, batch, head, start, 0, pattern.queries - start, 0, work, 1, *split)
        post_job(jobs, job_count, job)
        job_count += 1
        if steps > 0:
            load_resident(queues, query_count, resident, batch, head, start)
            query_count += 1

        key_head = head // sizes.group
        for index in range(steps):
            position = any_tile(sources.key_lists, walk, index) * CONFIG.block_streamed
            begin_tile(queues, count, streamed, batch, key_head, position)
            if index < masked_steps:
                columns = position + loader_range(CONFIG.block_streamed)
                of_keys = gl.where(real_keys(pattern, sources.key_mask, batch, columns), columns, HIDDEN_KEY)
                put_token_data(queues.first, count, POSITION, gl.where(columns < pattern.keys, of_keys, ABSENT_KEY))
                if CONFIG.labels:
                    put_token_data(queues.first, count, LABEL, key_labels(pattern, batch, columns))
            if CONFIG.indices:
                put_token_data(queues.first, count, START, position + 0 * loader_range(CONFIG.block_streamed))
            end_tile(queues, count, streamed, batch, key_head, position)
            count += 1
        work = next_work(sources.schedule, work, total)
    post_stop(jobs, job_count)
