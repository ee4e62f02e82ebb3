"""out[i] = sum over the visible j of softmax_j(scale q[i].k[j] + g[j+1] + ... + g[i]) v[j]

A job of `schedule.py` walks backwards from the newest key, so that a key's gate sum is a plain
running sum. Nothing is subtracted: the error does not grow with the length, and a gate of -inf needs no care. A split
sums only its own gates, and `merge.py` carries their total over to the older splits. All logarithms are to base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..early_start import await_earlier_kernels
from ..logits import LOG2_E, LogitOptions, form_logits
from ..matmuls import row_products
from ..softmax import SoftmaxState, add_tile, finish_rows, start_from_sinks, start_softmax
from ..splits import Partials, store_split
from ..tiles import View, head_of, load_rows, store_rows
from . import pages, schedule
from .pages import NO_PAGE, Pool, find_pages, load_gates, load_tokens, page_rows
from .schedule import Job, Keys, Requests, find_job, find_keys, position_of, result_rows, share_out


class _Rows(NamedTuple):
    queries: tl.tensor
    positions: tl.tensor
    """Negative for a row that does not exist."""
    heads: tl.tensor
    """Those of the gates: a scalar, or a column that repeats down the rows."""
    key_head: tl.tensor
    request: tl.tensor
    newest: tl.tensor
    """The position of the request's last key."""


@triton.jit
def _following_gates(
    g: View, pool: Pool, rows: _Rows, columns: tl.tensor, oldest: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """The gate after each key, up to each row's own. Without CAUSAL, a head's rows share one vector."""
    tokens, seen = columns + 1, True
    if CAUSAL:
        tokens, seen = tokens[None, :], tokens[None, :] <= rows.positions[:, None]
    return load_gates(g, pool, rows.request, rows.heads, tokens, (tokens > oldest) & (tokens <= rows.newest), seen)


@triton.jit
def _repeat_down(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """From a row for each head to one for each query and head."""
    if len(values.shape) == 2 and values.shape[0] < ROWS:
        repeated = tl.broadcast_to(values[None, :, :], (ROWS // values.shape[0], values.shape[0], values.shape[1]))
        values = repeated.reshape(ROWS, values.shape[1])
    return values


@triton.jit
def _add_keys(
    state: SoftmaxState,
    passed: tl.tensor,
    rows: _Rows,
    keys: Keys,
    k: View,
    v: View,
    g: View | None,
    pool: Pool,
    window: tl.tensor | None,
    options: LogitOptions,
    CAUSAL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[SoftmaxState, tl.tensor]:
    """`passed` is each row's sum of the gates so far. Without CAUSAL, every key is older than every row."""
    STEP: tl.constexpr = CONFIG.block_keys
    newest = keys.stop - 1 - tl.arange(0, STEP)
    oldest = tl.maximum(keys.oldest, keys.stop - keys.tiles * STEP)
    # Triton's pipeliner would spend half of its depth on the pages, and passes over loads as narrow as the gates. So
    # both are fetched a step ahead by hand.
    next_pages = find_pages(pool, rows.request, newest, newest >= oldest)
    if g is not None:
        next_gates = _following_gates(g, pool, rows, newest, oldest, CAUSAL)
    for tile in range(keys.tiles):
        columns = newest - tile * STEP
        if pool.block_table is None:
            page, present = rows.request, columns >= oldest
        else:
            page, present = next_pages, next_pages != NO_PAGE
            next_pages = find_pages(pool, rows.request, columns - STEP, columns - STEP >= oldest)
        where = (rows.key_head, page, page_rows(pool, columns), present)
        key_tile = load_tokens(k, *where, CONFIG.key_size, CONFIG.key_width, CONFIG)
        values = load_tokens(v, *where, CONFIG.value_size, CONFIG.value_width, CONFIG)

        bias = 0.0
        if g is not None:
            gates = next_gates.to(tl.float32) * LOG2_E
            next_gates = _following_gates(g, pool, rows, columns - STEP, oldest, CAUSAL)
            bias = _repeat_down(tl.cumsum(gates, len(gates.shape) - 1), CONFIG.block_queries)
        bias = tl.where(present, bias, float("-inf"))
        logits = form_logits(row_products(rows.queries, key_tile, CONFIG), options, bias)
        if CAUSAL:
            logits = tl.where(columns[None, :] <= rows.positions[:, None], logits, float("-inf"))
        if window is not None:
            logits = tl.where(
                columns[None, :] > (tl.maximum(rows.positions, 0) - window)[:, None], logits, float("-inf")
            )
        if g is None:
            state = add_tile(state, logits, values, CONFIG)
        else:
            state = add_tile(state, logits, values, CONFIG, passed)
            total = tl.sum(gates, len(gates.shape) - 1, keep_dims=True)
            passed += tl.ravel(_repeat_down(total, CONFIG.block_queries))
    return state, passed


@triton.jit
def _do_job(
    job: Job,
    bundle: tl.tensor,
    q: View,
    k: View,
    v: View,
    g: View | None,
    out: View,
    lse: tl.tensor | None,
    partials: Partials,
    requests: Requests,
    pool: Pool,
    options: LogitOptions,
    MEMBERS: tl.constexpr,
    CHUNKS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = CONFIG.block_queries
    request, keys = job.request, find_keys(requests, job, 1, CONFIG)
    numbers = job.first_row + tl.arange(0, ROWS)
    tokens, row_heads = numbers // MEMBERS, bundle * MEMBERS + numbers % MEMBERS
    exists = tokens < request.queries
    q_rows = head_of(q, request.batch, row_heads, request.first_query + tokens, CONFIG)
    query_tile = load_rows(q_rows, None, exists, CONFIG.key_size, CONFIG.key_width)
    positions = tl.where(exists, position_of(request, tokens), -1)
    gate_heads = bundle if CHUNKS else row_heads[:, None]
    rows = _Rows(
        query_tile, positions, gate_heads, bundle * MEMBERS // requests.group, request.number, request.stop - 1
    )

    state, passed = start_softmax(ROWS, CONFIG.value_width), tl.full([ROWS], 0, tl.float32)
    if options.sinks is not None:
        state = SoftmaxState(state.out, *start_from_sinks(options.sinks, row_heads, job.split))
    # Keys that are older than every query need no mask, and a head's queries can share the sums of their gates.
    TWO_RUNS: tl.constexpr = CHUNKS or (g is not None and MEMBERS < ROWS and ROWS % MEMBERS == 0)
    if TWO_RUNS:
        ahead = tl.maximum(keys.stop - position_of(request, job.first_row // MEMBERS), 0)
        near = tl.minimum(tl.cdiv(ahead, CONFIG.block_keys), keys.tiles)
        newer = Keys(keys.oldest, keys.stop, near)
        state, passed = _add_keys(state, passed, rows, newer, k, v, g, pool, requests.window, options, True, CONFIG)
        keys = Keys(keys.oldest, keys.stop - near * CONFIG.block_keys, keys.tiles - near)
        if not CHUNKS:
            rows = _Rows(rows.queries, rows.positions, bundle * MEMBERS + tl.arange(0, MEMBERS)[:, None], *rows[3:])
    state, passed = _add_keys(state, passed, rows, keys, k, v, g, pool, requests.window, options, not TWO_RUNS, CONFIG)

    if job.splits > 1:
        entries = job.first_entry + numbers * job.splits + job.split
        store_split(partials, entries, exists, state, None if g is None else passed)
    else:
        finished = finish_rows(state.row_max, state.row_sum, True)
        if lse is not None:
            natural = tl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf"))
            tl.store(lse + result_rows(requests, request, tokens, row_heads), natural, exists)
        result = tl.where(finished.live[:, None], state.out * finished.factor[:, None], 0.0)
        out_rows = head_of(out, request.batch, row_heads, request.first_query + tokens, CONFIG)
        store_rows(out_rows, None, exists, result, CONFIG.value_size)


@triton.jit(do_not_specialize=[*schedule.UNSPECIALIZED, *pages.UNSPECIALIZED])
def decode_kernel(
    q: View,
    k: View,
    v: View,
    g: View | None,
    out: View,
    lse: tl.tensor | None,
    partials: Partials,
    cache_seqlens: tl.tensor,
    seq_start: tl.tensor | None,
    cu_seqlens_q: tl.tensor | None,
    window: tl.tensor | None,
    batch: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    start_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    members: tl.constexpr,
    fewest_queries: tl.tensor,
    most_queries: tl.tensor,
    spare_slots: tl.tensor,
    shortest_split: tl.tensor,
    bundle_entries: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_bits: tl.tensor,
    logit_options: LogitOptions,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """With CHUNKS a bundle is one head, and most tiles need no mask."""
    await_earlier_kernels()
    requests = Requests(
        *(cache_seqlens, seq_start, cu_seqlens_q, window, batch, queries, capacity, start_heads, heads, group),
        *(members, fewest_queries, most_queries, spare_slots, shortest_split, bundle_entries),
    )
    pool = Pool(block_table, table_stride, pages, page_bits)
    # Bundles vary fastest, so that programs that run together read neighbouring memory and share the gates' sectors.
    bundles = heads // members
    bundle = tl.program_id(0) % bundles
    shares = share_out(requests, tl.program_id(1), bundle, tl.arange(0, LANES), CONFIG.block_queries)
    # There is a program for each job of a typical step. The worst that the shapes allow would leave most of them idle.
    slots, stride = tl.sum(shares.tiles * shares.splits, 0), tl.num_programs(0) // bundles
    for slot in tl.range(tl.program_id(0) // bundles, slots, stride, num_stages=1, disable_licm=True):
        job = find_job(requests, shares, bundle, slot, CONFIG.block_queries)
        _do_job(job, bundle, q, k, v, g, out, lse, partials, requests, pool, logit_options, members, CHUNKS, CONFIG)
