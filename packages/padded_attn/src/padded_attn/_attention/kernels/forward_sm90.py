"""The Hopper kernels that hold queries and stream keys: the forward pass and grad_q. `sm90/` does the arithmetic."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.sm90.backward_dq import grad_queries
from ..._common.attention.sm90.forward import attend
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
from ..._common.attention.tiles import LOG2_E, assign_work
from . import tile_lists


@gluon.jit
def _load(
    queues: Queues,
    resident: gl.tuple,
    streamed: gl.tuple,
    schedule: gl.tensor,
    sizes: gl.tuple,
    key_mask: gl.tuple | None,
    key_plan: gl.tensor | None,
    query_mask: gl.tuple | None,
    all_lse: gl.tensor | None,
    grad_lse: gl.tensor | None,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    """The forward pass gives `query_mask`. In the backward pass `all_lse` shows which queries take part."""
    BACKWARD: gl.constexpr = all_lse is not None
    jobs = queues.jobs
    batch_heads, heads, group, queries, keys, reach, wave = sizes
    tiles = gl.cdiv(queries, RESIDENT)
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = first_work(schedule, batch_heads * tiles, SETUP)
    while work < batch_heads * tiles:
        batch_head, tile = assign_work(work, batch_heads, tiles, wave)
        batch, head = batch_head // heads, batch_head % heads
        start = (tiles - 1 - tile) * RESIDENT
        rows = start + loader_range(RESIDENT)
        if BACKWARD:
            offsets = (batch.to(gl.int64) * queries + rows) * heads + head
            lse = gl.load(all_lse + offsets, rows < queries, float("-inf"))
            real = lse != float("-inf")
        else:
            real = tile_lists.is_real(query_mask, batch, rows, queries) & (rows + reach >= 0)
        walk = tile_lists.walk_keys(
            key_mask, key_plan, batch, start, gl.max(real.to(gl.int32), 0) != 0, keys, reach, SPEC
        )
        steps, masked_steps = walk.masked_tiles + walk.whole_tiles, gl.maximum(walk.masked_tiles, 1)

        wait_free(jobs.ring, job_count)
        put_term(jobs, job_count, POSITION, gl.where(real, rows + reach, HIDDEN_QUERY))
        if BACKWARD:
            put_term(jobs, job_count, BIAS, gl.where(real, -LOG2_E * lse, float("-inf")))
            if grad_lse is None:
                put_term(jobs, job_count, DELTA, gl.zeros_like(lse))
            else:
                put_term(jobs, job_count, DELTA, -gl.load(grad_lse + offsets, real, 0.0))
        post_job(jobs, job_count, Job(steps, masked_steps, steps > 0, batch, head, start, 0, queries - start, 0, work))
        job_count += 1
        if steps > 0:
            load_resident(queues, query_count, resident, batch, head, start)
            query_count += 1

        key_head = head // group
        for index in range(steps):
            position = tile_lists.any_tile(key_plan, walk, index) * SETUP.step
            begin_tile(queues, count, streamed, batch, key_head, position)
            if index < masked_steps:
                columns = position + loader_range(SETUP.step)
                positions = gl.where(tile_lists.is_real(key_mask, batch, columns, keys), columns, HIDDEN_KEY)
                put_term(queues.first, count, POSITION, positions)
            end_tile(queues, count, streamed, batch, key_head, position)
            count += 1
        work = next_work(schedule, batch_heads * tiles, SETUP)
    post_stop(jobs, job_count)


@gluon.jit
def _save_lse(saved: gl.tuple, job: Job, rows: gl.tensor, lse: gl.tensor, live: gl.tensor) -> None:
    pointer, queries, heads = saved
    offsets = (job.batch.to(gl.int64) * queries + job.token + rows) * heads + job.head
    gl.store(pointer + offsets, gl.where(live, lse * (1 / LOG2_E), float("-inf")), rows < job.stop_row)


@gluon.jit
def _save_row_terms(
    saved: gl.tuple, job: Job, rows: gl.tensor, bias: gl.tensor, delta: gl.tensor, _row_sum: gl.tensor
) -> None:
    row_terms, row_length, heads = saved
    gl.store(
        tile_lists.row_field(row_terms, job.batch * heads + job.head, row_length, tile_lists.LSE) + job.token + rows,
        -bias,
    )
    gl.store(
        tile_lists.row_field(row_terms, job.batch * heads + job.head, row_length, tile_lists.DELTA) + job.token + rows,
        delta,
    )


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "queries", "keys", "reach", "wave"])
def forward_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tuple,
    lse: gl.tensor,
    schedule: gl.tensor,
    query_mask: gl.tuple | None,
    key_mask: gl.tuple | None,
    key_plan: gl.tensor | None,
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
    sizes = (batch_heads, heads, group, queries, keys, reach, wave)
    queues = make_queues((q,), (k, v), SETUP)
    operands = (out, schedule, scale, NO_WINDOW, (lse, queries, heads))
    gl.warp_specialize(
        [
            (attend, (queues, operands, gl.constexpr(_save_lse), 0, SPEC, SETUP)),
            (attend, (queues, operands, gl.constexpr(_save_lse), 1, SPEC, SETUP)),
            (_load, (queues, (q,), (k, v), schedule, sizes, key_mask, key_plan, query_mask, None, None, SPEC, SETUP)),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )


@gluon.jit(do_not_specialize=["batch_heads", "heads", "group", "queries", "keys", "reach", "wave"])
def grad_queries_kernel_sm90(
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tuple,
    grad_q: gl.tuple,
    schedule: gl.tensor,
    lse: gl.tensor,
    grad_lse: gl.tensor | None,
    row_terms: gl.tensor,
    row_length: gl.tensor,
    key_mask: gl.tuple | None,
    key_plan: gl.tensor | None,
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
    sizes = (batch_heads, heads, group, queries, keys, reach, wave)
    resident = (q, grad_out)
    queues = make_queues(resident, (k, v), SETUP)
    operands = (out, grad_q, scale, NO_WINDOW, (row_terms, row_length, heads))
    gl.warp_specialize(
        [
            (grad_queries, (queues, operands, gl.constexpr(_save_row_terms), 0, SPEC, SETUP)),
            (grad_queries, (queues, operands, gl.constexpr(_save_row_terms), 1, SPEC, SETUP)),
            (_load, (queues, resident, (k, v), schedule, sizes, key_mask, key_plan, None, lse, grad_lse, SPEC, SETUP)),
        ],
        [4, 1],
        [SETUP.registers, ALL_REGISTERS - 2 * SETUP.registers],
    )
