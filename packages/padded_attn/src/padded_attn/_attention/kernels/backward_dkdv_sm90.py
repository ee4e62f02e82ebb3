"""The Hopper kernel that holds keys and streams queries: grad_k and grad_v. `sm90/` does the arithmetic."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.sm90.backward_dkdv import grad_keys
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
    put_term,
)
from ..._common.attention.sm90.queues import ALL_REGISTERS, Queues, begin_tile, end_tile, load_resident, make_queues
from ..._common.attention.sm90.rings import wait_free
from ..._common.attention.sm90.schedule import first_work, next_work
from ..._common.attention.tiles import assign_work
from . import tile_lists


@gluon.jit
def _load(
    queues: Queues,
    resident: gl.tuple,
    streamed: gl.tuple,
    schedule: gl.tensor,
    sizes: gl.tuple,
    row_terms: gl.tensor,
    key_mask: gl.tuple | None,
    query_mask: gl.tuple | None,
    query_plan: gl.tensor | None,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    jobs = queues.jobs
    batch_heads, heads, group, queries, keys, reach, wave, row_length = sizes
    tiles, batch_key_heads = gl.cdiv(keys, RESIDENT), batch_heads // group
    job_count, key_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(schedule, batch_key_heads * tiles, SETUP)
    while work < batch_key_heads * tiles:
        batch_key_head, tile = assign_work(work, batch_key_heads, tiles, wave)
        batch, first_head = batch_key_head * group // heads, batch_key_head * group % heads
        start = tile * RESIDENT
        columns = start + loader_range(RESIDENT)
        real = tile_lists.is_real(key_mask, batch, columns, keys)
        wanted = gl.max(real.to(gl.int32), 0) != 0
        walk = tile_lists.walk_queries(query_mask, query_plan, batch, start, wanted, queries, reach, SPEC)
        steps = walk.masked_tiles + walk.whole_tiles
        if steps > 0:
            load_resident(queues, key_count, resident, batch, first_head // group, start)
            key_count += 1

        for head in range(first_head, first_head + gl.where(steps > 0, group, 1)):
            wait_free(jobs.ring, job_count)
            put_term(jobs, job_count, POSITION, gl.where(real, columns, HIDDEN_KEY))
            job = Job(steps, gl.maximum(walk.masked_tiles, 1), steps > 0, batch, head, start, 0, keys - start, 0, work)
            post_job(jobs, job_count, job)
            job_count += 1
            for index in range(steps):
                position = tile_lists.any_tile(query_plan, walk, index) * SETUP.step
                rows = position + loader_range(SETUP.step)
                lse = gl.load(tile_lists.row_field(row_terms, batch * heads + head, row_length, tile_lists.LSE) + rows)
                delta = gl.load(
                    tile_lists.row_field(row_terms, batch * heads + head, row_length, tile_lists.DELTA) + rows
                )
                begin_tile(queues, count, streamed, batch, head, position)
                put_term(queues.first, count, POSITION, gl.where(lse != float("inf"), rows + reach, HIDDEN_QUERY))
                put_term(queues.first, count, BIAS, -lse)
                put_term(queues.first, count, DELTA, delta)
                end_tile(queues, count, streamed, batch, head, position)
                count += 1
        work = next_work(schedule, batch_key_heads * tiles, SETUP)
    post_stop(jobs, job_count)


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "queries", "keys", "reach", "wave"])
def grad_keys_kernel_sm90(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad_k: gl.tuple,
    grad_v: gl.tuple,
    schedule: gl.tensor,
    row_terms: gl.tensor,
    row_length: gl.tensor,
    key_mask: gl.tuple | None,
    query_mask: gl.tuple | None,
    query_plan: gl.tensor | None,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    reach: gl.tensor,
    scale: gl.tensor,
    wave: gl.tensor,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    sizes = (batch_heads, heads, group, queries, keys, reach, wave, row_length)
    queues = make_queues((k, v), (q, grad_out), SETUP)
    operands = (grad_k, grad_v, group, scale, NO_WINDOW, ())
    gl.warp_specialize(
        [
            (grad_keys, (queues, operands, None, 0, SPEC, SETUP)),
            (grad_keys, (queues, operands, None, 1, SPEC, SETUP)),
            (
                _load,
                (
                    queues,
                    (k, v),
                    (q, grad_out),
                    schedule,
                    sizes,
                    row_terms,
                    key_mask,
                    query_mask,
                    query_plan,
                    SPEC,
                    SETUP,
                ),
            ),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )
