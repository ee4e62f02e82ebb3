# A copy of shared/src/kernel_shared/copied/attention/decode/decode_sm90.py. Edit that file and run `nox -s sync`.
"""`decode.py` for chunks of a prompt on Hopper. This is the loader, and `../sm90/forward.py` does the arithmetic.

A bundle is one head. The loader walks backwards from the newest key, and copies each page of a tile by itself. Tiles on
the diagonal are masked, and so are those that reach the oldest keys. If a job has a page outside the pool, all are.

Gate sums are float64, and are measured from the job's first query: a row's is positive towards its own position, and a
key's is minus that. A key's plus a row's is the sum of the gates between the two that belong to this split.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...copies import async_load
from ...rings import Ring, buffer, publish, stage, wait_free
from ..early_start import await_earlier_kernels
from ..logits import LOG2_E, LogitOptions
from ..sm90 import jobs
from ..sm90.forward import ForwardOperands, forward
from ..sm90.jobs import (
    ABSENT_QUERY,
    BIAS,
    COARSE,
    FINE,
    HIDDEN_KEY,
    HIDDEN_QUERY,
    POSITION,
    RESIDENT,
    loader_range,
    post_job,
    post_stop,
    put_token_data,
)
from ..sm90.queues import Queues, load_resident, make_queues
from ..softmax import FinishedRows
from ..splits import CARRY, STATISTICS, Partials
from ..tiles import View
from . import pages, schedule
from .pages import NO_PAGE, Pool, find_pages, load_gates, page_rows
from .schedule import BLOCK_REQUESTS, Job, Keys, Requests, find_job, find_keys, position_of, share_out

# Sums of such gates keep the small ones to 2^-25, and nothing survives one unless logits differ by a million.
_LOWEST_GATE = gl.constexpr(-(2.0**20))


class _Destination(NamedTuple):
    lse: gl.tensor | None
    queries: gl.tensor
    heads: gl.tensor


@gluon.jit
def _save_lse(destination: _Destination, job: jobs.Job, rows: gl.tensor, finished: FinishedRows) -> None:
    if destination.lse is not None:
        offsets = (job.batch.to(gl.int64) * destination.queries + job.token + rows) * destination.heads + job.head
        lse = gl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf"))
        gl.store(destination.lse + offsets, lse, rows < job.stop_row)


@gluon.jit
def _load_pages(
    ring: Ring, count: gl.tensor, cache: tma.tensor_descriptor, page_numbers: gl.tuple, row: gl.tensor, head: gl.tensor
) -> None:
    """As `load_tile`. NO_PAGE lies outside the tensor, and so arrives as zeros."""
    ROWS: gl.constexpr = cache.block_shape[2]
    COLUMNS: gl.constexpr = cache.block_shape[3]
    WIDTH: gl.constexpr = ring.buffers.shape[2]
    COPIES: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0] * WIDTH // COLUMNS
    wait_free(ring, count)
    full = ring.full.index(stage(ring, count))
    mbarrier.expect(full, len(page_numbers) * COPIES * cache.block_type.nbytes)
    for page in gl.static_range(len(page_numbers)):
        for first in gl.static_range(0, COPIES * COLUMNS, COLUMNS):
            target = buffer(ring, count, first // WIDTH)
            if len(page_numbers) > 1:
                target = target.slice(first % WIDTH, COLUMNS, 1).slice(page * ROWS, ROWS, 0)
            async_load(cache, [page_numbers[page], head, row, first], full, target)


@gluon.jit
def _has_missing_pages(pool: Pool, request: gl.tensor, oldest: gl.tensor, stop: gl.tensor) -> gl.tensor:
    missing = gl.to_tensor(0)
    if pool.block_table is not None:
        last = (stop - 1) >> pool.page_bits
        for first in range(oldest >> pool.page_bits, last + 1, 128):
            columns = first + loader_range(128)
            found = find_pages(pool, request, columns << pool.page_bits, columns <= last)
            missing |= gl.max(((found == NO_PAGE) & (columns <= last)).to(gl.int32), 0)
    return missing != 0


@gluon.jit
def _exact(gates: gl.tensor) -> gl.tensor:
    wide = gates.to(gl.float64)
    return gl.where(wide < _LOWEST_GATE, _LOWEST_GATE, wide) * gl.cast(LOG2_E, gl.float64)


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _put_in_two_parts(channel: jobs.Channel, count: gl.tensor, LOW: gl.constexpr, sums: gl.tensor) -> None:
    coarse = sums.to(gl.float32)
    put_token_data(channel, count, COARSE, coarse)
    put_token_data(channel, count, LOW, (sums - coarse.to(gl.float64)).to(gl.float32))


@gluon.jit
def _count_masked(
    job: Job, keys: Keys, pool: Pool, window: gl.tensor | None, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The masked tiles at the start of the walk, and at its end."""
    STEP: gl.constexpr = CONFIG.block_streamed
    first, bottom = position_of(job.request, job.first_row), keys.stop - keys.tiles * STEP
    leading = gl.maximum(gl.cdiv(gl.maximum(keys.stop - first, 0), STEP), 1)
    if _has_missing_pages(pool, job.request.number, gl.maximum(bottom, keys.oldest), gl.minimum(keys.stop, first)):
        leading = keys.tiles
    seen_by_all = keys.oldest
    if window is not None:
        seen_by_all = gl.maximum(seen_by_all, gl.minimum(first + RESIDENT, job.request.stop) - window)
    leading = gl.minimum(leading, keys.tiles)
    return leading, gl.minimum(gl.cdiv(gl.maximum(seen_by_all - bottom, 0), STEP), keys.tiles - leading)


@gluon.jit
def _send_job(
    queues: Queues,
    counts: gl.tuple,
    descriptors: gl.tuple,
    g: View | None,
    statistics: gl.tensor,
    requests: Requests,
    pool: Pool,
    job: Job,
    head: gl.tensor,
    ALIGNMENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Takes and returns the counts of the jobs, query tiles and key tiles that have been sent."""
    STEP: gl.constexpr = CONFIG.block_streamed
    COPIED: gl.constexpr = descriptors[1].block_shape[2]
    job_count, query_count, count = counts
    request, keys = job.request, find_keys(requests, job, ALIGNMENT, CONFIG)
    token, key_head = request.first_query + job.first_row, head // requests.group
    if keys.tiles > 0:
        load_resident(queues, query_count, descriptors[:1], request.batch, head, token)
        query_count += 1
    first, rows = position_of(request, job.first_row), request.queries - job.first_row
    positions, exists = first + loader_range(RESIDENT), loader_range(RESIDENT) < rows
    if g is not None:
        last = gl.minimum(first + gl.minimum(rows, RESIDENT) - 1, keys.stop)
        counted = (positions > gl.maximum(first, keys.oldest)) & (positions <= last)
        row_gates = _exact(load_gates(g, pool, request.number, head, positions, counted, True))
        row_sums, passed = gl.associative_scan(row_gates, 0, _add), -gl.sum(row_gates, 0)
        followers = keys.stop + 1 - STEP + loader_range(STEP)
        next_gates = load_gates(
            g, pool, request.number, head, followers, (followers > keys.oldest) & (followers <= last), True
        )
    leading, trailing = _count_masked(job, keys, pool, requests.window, CONFIG)

    wait_free(queues.jobs.ring, job_count)
    marked = gl.where(exists, gl.where(positions < 0, ABSENT_QUERY, positions), HIDDEN_QUERY)
    put_token_data(queues.jobs, job_count, POSITION, marked)
    if g is not None:
        put_token_data(queues.jobs, job_count, BIAS, row_sums.to(gl.float32))
        _put_in_two_parts(queues.jobs, job_count, FINE, row_sums)
    first_entry = job.first_entry + job.first_row * job.splits + job.split
    of_rows, split = (request.batch, head, token, 0, rows, trailing), (job.split, job.splits, first_entry, job.splits)
    post_job(queues.jobs, job_count, jobs.Job(keys.tiles, leading, keys.tiles > 0, *of_rows, 0, 1, *split))

    for index in range(keys.tiles):
        start = keys.stop - (index + 1) * STEP
        page_numbers: gl.tuple = ()
        for offset in gl.static_range(0, STEP, COPIED):
            wanted = (start + offset + COPIED > keys.oldest) & (start + offset < request.stop)
            page_numbers += (find_pages(pool, request.number, gl.maximum(start + offset, 0), wanted),)
        row = start if ALIGNMENT == 1 else page_rows(pool, start)
        _load_pages(queues.first.ring, count, descriptors[1], page_numbers, row, key_head)
        columns, masked = start + loader_range(STEP), (index < leading) | (index >= keys.tiles - trailing)
        if g is not None:
            gates, followers = _exact(next_gates), columns + 1 - STEP
            following = (followers > keys.oldest) & (followers <= last)
            next_gates = load_gates(g, pool, request.number, head, followers, following, True)
            sums = passed + gl.associative_scan(gates, 0, _add, reverse=True)
            passed += gl.sum(gates, 0)
            if masked:
                _put_in_two_parts(queues.first, count, BIAS, sums)
            else:
                put_token_data(queues.first, count, BIAS, sums.to(gl.float32))
        if masked:
            found = find_pages(pool, request.number, columns, (columns >= keys.oldest) & (columns < request.stop))
            put_token_data(queues.first, count, POSITION, gl.where(found == NO_PAGE, HIDDEN_KEY, columns))
        publish(queues.first.ring, count, ONLY_ASYNC=True)
        _load_pages(queues.second, count, descriptors[2], page_numbers, row, key_head)
        count += 1

    if g is not None and job.splits > 1:
        carries = gl.where(positions > keys.stop - keys.tiles * STEP, row_sums + passed, 0.0).to(gl.float32)
        gl.store(statistics + (first_entry + loader_range(RESIDENT) * job.splits) * STATISTICS + CARRY, carries, exists)
    return job_count + 1, query_count, count


@gluon.jit
def _send_jobs(
    queues: Queues,
    descriptors: gl.tuple,
    g: View | None,
    statistics: gl.tensor,
    requests: Requests,
    pool: Pool,
    LANES: gl.constexpr,
    ALIGNMENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    counts = (gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    for block in range(gl.cdiv(requests.batch, BLOCK_REQUESTS)):
        work, more = gl.program_id(0), gl.to_tensor(True)
        while more:
            head, slot = work % requests.heads, work // requests.heads
            shares = share_out(requests, gl.to_tensor(block), head, loader_range(LANES), RESIDENT)
            job = find_job(requests, shares, head, slot, RESIDENT)
            if job.splits > 0:
                counts = _send_job(
                    queues, counts, descriptors, g, statistics, requests, pool, job, head, ALIGNMENT, CONFIG
                )
            # Another head may have more splits than this one.
            more = slot < gl.sum(shares.tiles, 0) + requests.spare_slots
            # Back and forth, so that a program with a long job gets a short one next.
            work += 2 * (gl.num_programs(0) - work % gl.num_programs(0)) - 1
    post_stop(queues.jobs, counts[0])


@gluon.jit(do_not_specialize=[*schedule.UNSPECIALIZED, *pages.UNSPECIALIZED])
def decode_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    g: View | None,
    out: View,
    lse: gl.tensor | None,
    partials: Partials,
    cache_seqlens: gl.tensor,
    seq_start: gl.tensor | None,
    cu_seqlens_q: gl.tensor | None,
    window: gl.tensor | None,
    batch: gl.tensor,
    queries: gl.tensor,
    capacity: gl.tensor,
    start_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    members: gl.constexpr,
    fewest_queries: gl.tensor,
    most_queries: gl.tensor,
    spare_slots: gl.tensor,
    shortest_split: gl.tensor,
    bundle_entries: gl.tensor,
    block_table: gl.tensor | None,
    table_stride: gl.tensor,
    pages: gl.tensor,
    page_bits: gl.tensor,
    logit_options: LogitOptions,
    LANES: gl.constexpr,
    ALIGNMENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Tiles begin at multiples of ALIGNMENT, so that no copy crosses the edge of a page."""
    requests = Requests(
        *(cache_seqlens, seq_start, cu_seqlens_q, window, batch, queries, capacity, start_heads, heads, group),
        *(members, fewest_queries, most_queries, spare_slots, shortest_split, bundle_entries),
    )
    pool = Pool(block_table, table_stride, pages, page_bits)
    operands = ForwardOperands(out, None, logit_options, window, _Destination(lse, queries, heads), partials)
    queues = make_queues((q,), (k, v), CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (forward, (queues, operands, gl.constexpr(_save_lse), 0, CONFIG)),
            (forward, (queues, operands, gl.constexpr(_save_lse), 1, CONFIG)),
            (_send_jobs, (queues, (q, k, v), g, partials.statistics, requests, pool, LANES, ALIGNMENT, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
