"""`backward_dkdv.py` for Hopper. `_common/attention/sm90` does the arithmetic."""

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
from ..._common.attention.sm90.ordered_dq import (
    OrderedDq,
    Turn,
    add_pieces,
    await_turns,
    make_ordered_dq,
    pass_turns_on,
    request_turn,
)
from ..._common.attention.sm90.queues import Queues, begin_tile, end_tile, load_resident, make_queues
from ..._common.attention.splits import locate_split, share_of_group
from ..._common.attention.tiles import View
from ..._common.rings import wait_free
from . import row_data as row_layout
from .pattern import Pattern, key_labels, query_labels, query_positions, real_keys
from .row_data import row_field
from .tile_lists import Mask
from .walk import (
    UNSPECIALIZED,
    Sizes,
    any_tile,
    count_seen_tiles,
    count_visited_before,
    share_of_walk,
    survey_mask,
    walk_queries,
)


class _Sources(NamedTuple):
    sizes: Sizes
    wave: gl.tensor
    splits: gl.tensor
    schedule: Schedule
    key_mask: Mask | None
    query_mask: Mask | None
    key_lists: gl.tensor | None
    query_lists: gl.tensor | None
    listed: gl.tensor
    row_data: gl.tensor
    row_length: gl.tensor


@gluon.jit
def _load_queries(
    queues: Queues,
    dq: OrderedDq | None,
    sources: _Sources,
    resident: gl.tuple,
    streamed: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.block_streamed
    jobs, sizes = queues.jobs, sources.sizes
    heads, group, pattern = sizes.heads, sizes.group, sizes.pattern
    tiles, batch_key_heads = gl.cdiv(pattern.keys, RESIDENT), sizes.batch_heads // group
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    total = batch_key_heads * tiles * sources.splits
    work = first_work(sources.schedule, total)
    while work < total:
        batch_key_head, tile = assign_work(work // sources.splits, batch_key_heads, tiles, sources.wave)
        batch, key_head = batch_key_head // (heads // group), batch_key_head % (heads // group)
        if CONFIG.with_dq:
            # Later keys go first. A causal job then starts at queries that earlier jobs have left behind.
            tile = tiles - 1 - tile
        start = tile * RESIDENT
        columns = start + loader_range(RESIDENT)
        real = real_keys(pattern, sources.key_mask, batch, columns)
        if CONFIG.with_dq:
            of_keys = survey_mask(sources.key_mask, sources.listed, batch, pattern.keys, loader_range(32), RESIDENT)
            visited_so_far = count_visited_before(sources.key_lists, of_keys, tile + 1)
            wanted = visited_so_far > count_visited_before(sources.key_lists, of_keys, tile)
        else:
            wanted = gl.max(real.to(gl.int32), 0) != 0
        survey = survey_mask(sources.query_mask, sources.listed, batch, pattern.queries, loader_range(256), STEP)
        split = locate_split(
            work % sources.splits, sources.splits, batch, start, key_head, pattern.keys, heads // group
        )
        first_member, members, share, shares = share_of_group(group, split.number, split.count)
        first_head = key_head * group + first_member
        walk = walk_queries(sources.query_lists, survey, pattern, columns, real, start, wanted, CONFIG)
        walk = share_of_walk(walk, share, shares)
        steps, masked_steps = walk.masked_tiles + walk.whole_tiles, gl.maximum(walk.masked_tiles, 1)
        if steps > 0:
            load_resident(queues, key_count, resident, batch, key_head, start)
            key_count += 1

        for head in range(first_head, first_head + gl.where(steps > 0, members, 1)):
            wait_free(jobs.ring, job_count)
            put_token_data(jobs, job_count, POSITION, gl.where(real, columns, HIDDEN_KEY))
            if CONFIG.labels:
                put_token_data(jobs, job_count, LABEL, key_labels(pattern, batch, columns))
            job = Job(
                steps, masked_steps, steps > 0, batch, head, start, 0, pattern.keys - start, 0, work, members, *split
            )
            post_job(jobs, job_count, job)
            job_count += 1
            for index in range(steps):
                position = any_tile(sources.query_lists, walk, index) * STEP
                rows, batch_head = position + loader_range(STEP), batch * heads + head
                bias = gl.load(row_field(sources.row_data, batch_head, sources.row_length, row_layout.BIAS) + rows)
                delta = gl.load(row_field(sources.row_data, batch_head, sources.row_length, row_layout.DELTA) + rows)
                begin_tile(queues, count, streamed, batch, head, position)
                positions = gl.where(bias != float("-inf"), query_positions(pattern, batch, rows), HIDDEN_QUERY)
                put_token_data(queues.first, count, POSITION, gl.where(rows < pattern.queries, positions, ABSENT_QUERY))
                put_token_data(queues.first, count, BIAS, bias)
                put_token_data(queues.first, count, DELTA, delta)
                if CONFIG.labels and index < masked_steps:
                    put_token_data(queues.first, count, LABEL, query_labels(pattern, batch, rows))
                if CONFIG.indices:
                    put_token_data(queues.first, count, START, position + 0 * rows)
                end_tile(queues, count, streamed, batch, head, position)
                if CONFIG.with_dq:
                    seen = count_seen_tiles(position + STEP - 1, pattern.causal_offset, tiles, RESIDENT)
                    earlier = count_visited_before(sources.key_lists, of_keys, seen) - visited_so_far
                    request_turn(dq, count, Turn(batch_head * (sources.row_length // STEP) + position // STEP, earlier))
                count += 1
        work = next_work(sources.schedule, work, total)
    post_stop(jobs, job_count)
    if CONFIG.with_dq:
        request_turn(dq, count, Turn(-1, 0))


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def backward_dkdv_kernel_sm90(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    dk: View,
    dv: View,
    schedule: Schedule,
    row_data: gl.tensor,
    row_length: gl.tensor,
    key_mask: Mask | None,
    query_mask: Mask | None,
    key_lists: gl.tensor | None,
    query_lists: gl.tensor | None,
    listed: gl.tensor,
    entries: gl.tensor,
    splits: gl.tensor,
    dq_first_pieces: tma.tensor_descriptor | None,
    dq_second_pieces: tma.tensor_descriptor | None,
    dq_counters: gl.tensor | None,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    causal_offset: gl.tensor,
    window: gl.tensor | None,
    query_segments: gl.tensor | None,
    key_segments: gl.tensor | None,
    wave: gl.tensor,
    logit_options: LogitOptions,
    CONFIG: gl.constexpr,
) -> None:
    sizes = Sizes(
        batch_heads, heads, group, Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    )
    dq_sums = (dq_first_pieces, dq_second_pieces)
    dq = make_ordered_dq(dq_sums, dq_counters, k.dtype, CONFIG) if CONFIG.with_dq else None
    operands = DkdvOperands(dk, dv, group, logit_options, window, None, entries, dq)
    sources = _Sources(
        sizes, wave, splits, schedule, key_mask, query_mask, key_lists, query_lists, listed, row_data, row_length
    )
    resident, streamed = (k, v) if CONFIG.with_dk else (k,), (q, grad_out)
    queues = make_queues(resident, streamed, CONFIG)
    await_earlier_kernels()
    SPARE: gl.constexpr = CONFIG.loader_registers
    if CONFIG.with_dq:
        gl.warp_specialize(
            [
                (backward_dkdv, (queues, operands, None, 0, CONFIG)),
                (backward_dkdv, (queues, operands, None, 1, CONFIG)),
                (_load_queries, (queues, dq, sources, resident, streamed, CONFIG)),
                (await_turns, (dq,)),
                (add_pieces, (dq, dq_sums)),
                (pass_turns_on, (dq,)),
            ],
            [4, 1, 1, 1, 1],
            [CONFIG.registers, SPARE, SPARE, SPARE, SPARE],
        )
    else:
        gl.warp_specialize(
            [
                (backward_dkdv, (queues, operands, None, 0, CONFIG)),
                (backward_dkdv, (queues, operands, None, 1, CONFIG)),
                (_load_queries, (queues, None, sources, resident, streamed, CONFIG)),
            ],
            [4, 1],
            [CONFIG.registers, SPARE],
        )
