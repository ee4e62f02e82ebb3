"""`backward_dkdv.py` for Hopper. `_common/attention/sm90` does the arithmetic."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.logits import LogitOptions
from ..._common.attention.schedule import assign_work
from ..._common.attention.sm90.backward_dkdv import DkdvOperands, backward_dkdv
from ..._common.attention.sm90.claims import first_work, next_work
from ..._common.attention.sm90.jobs import (
    BIAS,
    DELTA,
    HIDDEN_KEY,
    HIDDEN_QUERY,
    NO_WINDOW,
    POSITION,
    RESIDENT,
    Job,
    loader_range,
    post_job,
    post_stop,
    put_token_data,
)
from ..._common.attention.sm90.queues import ALL_REGISTERS, Queues, begin_tile, end_tile, load_resident, make_queues
from ..._common.attention.sm90.rings import wait_free
from ..._common.attention.tiles import View
from . import row_data as row_layout
from .row_data import row_field
from .tile_lists import Mask, is_real
from .walk import UNSPECIALIZED, Sizes, any_tile, walk_queries


class _Sources(NamedTuple):
    sizes: Sizes
    wave: gl.tensor
    schedule: gl.tensor
    key_mask: Mask | None
    query_mask: Mask | None
    query_lists: gl.tensor | None
    row_data: gl.tensor
    row_length: gl.tensor


@gluon.jit
def _load_queries(
    queues: Queues, sources: _Sources, resident: gl.tuple, streamed: gl.tuple, CONFIG: gl.constexpr
) -> None:
    jobs, sizes = queues.jobs, sources.sizes
    heads, group, causal_offset = sizes.heads, sizes.group, sizes.causal_offset
    tiles, batch_key_heads = gl.cdiv(sizes.keys, RESIDENT), sizes.batch_heads // group
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(sources.schedule, batch_key_heads * tiles, CONFIG)
    while work < batch_key_heads * tiles:
        batch_key_head, tile = assign_work(work, batch_key_heads, tiles, sources.wave)
        batch, first_head = batch_key_head * group // heads, batch_key_head * group % heads
        start = tile * RESIDENT
        columns = start + loader_range(RESIDENT)
        real = is_real(sources.key_mask, batch, columns, sizes.keys)
        wanted = gl.max(real.to(gl.int32), 0) != 0
        walk = walk_queries(
            sources.query_mask, sources.query_lists, batch, start, wanted, sizes.queries, causal_offset, CONFIG
        )
        steps, masked_steps = walk.masked_tiles + walk.whole_tiles, gl.maximum(walk.masked_tiles, 1)
        if steps > 0:
            load_resident(queues, key_count, resident, batch, first_head // group, start)
            key_count += 1

        for head in range(first_head, first_head + gl.where(steps > 0, group, 1)):
            wait_free(jobs.ring, job_count)
            put_token_data(jobs, job_count, POSITION, gl.where(real, columns, HIDDEN_KEY))
            job = Job(steps, masked_steps, steps > 0, batch, head, start, 0, sizes.keys - start, 0, work)
            post_job(jobs, job_count, job)
            job_count += 1
            for index in range(steps):
                position = any_tile(sources.query_lists, walk, index) * CONFIG.block_streamed
                rows, batch_head = position + loader_range(CONFIG.block_streamed), batch * heads + head
                bias = gl.load(row_field(sources.row_data, batch_head, sources.row_length, row_layout.BIAS) + rows)
                delta = gl.load(row_field(sources.row_data, batch_head, sources.row_length, row_layout.DELTA) + rows)
                begin_tile(queues, count, streamed, batch, head, position)
                positions = gl.where(bias != float("-inf"), rows + causal_offset, HIDDEN_QUERY)
                put_token_data(queues.first, count, POSITION, positions)
                put_token_data(queues.first, count, BIAS, bias)
                put_token_data(queues.first, count, DELTA, delta)
                end_tile(queues, count, streamed, batch, head, position)
                count += 1
        work = next_work(sources.schedule, batch_key_heads * tiles, CONFIG)
    post_stop(jobs, job_count)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def backward_dkdv_kernel_sm90(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    dk: View,
    dv: View,
    schedule: gl.tensor,
    row_data: gl.tensor,
    row_length: gl.tensor,
    key_mask: Mask | None,
    query_mask: Mask | None,
    query_lists: gl.tensor | None,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    causal_offset: gl.tensor,
    wave: gl.tensor,
    logit_options: LogitOptions,
    CONFIG: gl.constexpr,
) -> None:
    sizes = Sizes(batch_heads, heads, group, queries, keys, causal_offset)
    operands = DkdvOperands(dk, dv, group, logit_options, NO_WINDOW, None)
    sources = _Sources(sizes, wave, schedule, key_mask, query_mask, query_lists, row_data, row_length)
    resident, streamed = (k, v), (q, grad_out)
    queues = make_queues(resident, streamed, CONFIG)
    gl.warp_specialize(
        [
            (backward_dkdv, (queues, operands, None, 0, CONFIG)),
            (backward_dkdv, (queues, operands, None, 1, CONFIG)),
            (_load_queries, (queues, sources, resident, streamed, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, ALL_REGISTERS - 2 * CONFIG.registers],
    )
