# A copy of shared/src/kernel_shared/copied/attention/decode/launch.py. Edit that file and run `nox -s sync`.
"""The launches of a decoding step."""

from typing import Any, NamedTuple

from torch import Tensor

from ...recorder import Recorder
from ...sizes import ceil_div, next_power_of_two
from ..config import RESIDENT_TOKENS, Config, Pipeline, Problem, describe, make_config
from ..early_start import launch_early
from ..launch import FIRST_REGISTERS, empty_partials, find_kernel, gluon_descriptor, pipelined_config, view
from ..logits import LogitOptions
from ..splits import Partials
from ..tiles import View
from ..work import combine_tile
from . import tuning
from .decode import decode_kernel
from .merge import merge_kernel
from .pages import Pool
from .reference import capacity
from .schedule import BLOCK_REQUESTS, Requests
from .step import Step
from .tuning import DecodeTiles

# Positions have 32 bits, and a tile may reach past the last.
MOST_KEYS = 2**31 - 1024
_SMALLEST_COPIED_PAGE = 16
"""Each page is a copy of its own for the Hopper kernel, whose loader would not keep up with more of them."""
_MOST_FILLINGS = 4
"""Each block of requests may fill the GPU with splits, but together they fill it at most this often."""
_MERGING_WARPS = 16
"""For each multiprocessor."""


class _Call(NamedTuple):
    """q and the results have four axes, and a batch of one if they are packed."""

    recorder: Recorder
    problem: Problem
    step: Step
    out: Tensor
    lse: Tensor | None
    pool: Pool
    window: int | None
    logit_options: LogitOptions


def launch_decode(
    recorder: Recorder, step: Step, out: Tensor, lse: Tensor | None, window: int | None, logit_options: LogitOptions
) -> None:
    """The results are contiguous. `window` counts a query's own key."""
    if out.numel() == 0:
        return
    packed, (k, v) = step.cu_seqlens_q is not None, step[1:3]
    q, out = (x[None] if packed else x for x in (step.q, out))
    lengths, starts, boundaries = (
        x if x is None else recorder.contiguous(x) for x in (step.cache_seqlens, step.seq_start, step.cu_seqlens_q)
    )
    assert lengths is not None
    step = step._replace(q=q, cache_seqlens=lengths, seq_start=starts, cu_seqlens_q=boundaries)
    problem = describe(recorder.device, q, k, v)
    can_copy = k.numel() > 0 and _copied_rows(step, RESIDENT_TOKENS) >= _SMALLEST_COPIED_PAGE
    keys = min(capacity(k, step.block_table), MOST_KEYS)
    problem = problem._replace(batch=lengths.shape[0], keys=keys, can_pipeline=problem.can_pipeline and can_copy)
    window = None if window is None else min(window, MOST_KEYS)
    call = _Call(recorder, problem, step, out, lse, as_pool(recorder, k, step.block_table), window, logit_options)

    rows = _mean_queries(call) * problem.group
    tiles, chunk_tiles = (
        tuning.select_tiles(problem, rows),
        tuning.select_chunk_tiles(problem, step.g_cache is not None),
    )
    # Fewer than 16 rows save only on the gates, which is worth a kernel of its own only for plain decoding.
    fewest_rows = 1 if step.g_cache is not None and problem.queries == 1 and not packed else 16
    tiles = tiles._replace(block_rows=min(max(next_power_of_two(rows), fewest_rows), tiles.block_rows))
    # A step of either kernel takes about as long. This many queries are a tile for each head in both.
    most = problem.queries if chunk_tiles is None else min(tiles.block_rows, problem.queries)
    if packed or problem.queries == most:
        _launch_range(call, tiles, problem.group, 1, most)
    if chunk_tiles is not None and problem.queries > most:
        _launch_range(call, chunk_tiles, 1, most + 1, problem.queries)


def as_pool(recorder: Recorder, cache: Tensor, block_table: Tensor | None) -> Pool:
    pages, page_bits = cache.shape[0], max(cache.shape[1] - 1, 0).bit_length()
    if block_table is None:
        return Pool(None, 0, pages, page_bits)
    block_table = block_table if block_table.stride(1) == 1 else recorder.contiguous(block_table)
    return Pool(block_table, block_table.stride(0), pages, page_bits)


def gate_view(g_cache: Tensor | None) -> View | None:
    return None if g_cache is None else View._make((g_cache, *g_cache.stride(), 0))


def _mean_queries(call: _Call) -> int:
    problem = call.problem
    return problem.queries if call.step.cu_seqlens_q is None else ceil_div(problem.queries, max(problem.batch, 1))


def _copied_rows(step: Step, block_keys: int) -> int:
    """The keys that lie together in memory, up to a tile."""
    one_page = step.block_table is None or step.block_table.shape[1] <= 1
    return block_keys if one_page else min(step.k_cache.shape[1], block_keys)


def _launch_range(call: _Call, row: DecodeTiles | Pipeline, members: int, fewest: int, most: int) -> None:
    """Serves the requests with from `fewest` to `most` queries."""
    recorder, problem, step = call[:3]
    if isinstance(row, Pipeline):
        block_rows, block_keys, shortest = RESIDENT_TOKENS, row.block_streamed, tuning.SHORTEST_PIPELINED_SPLIT
    else:
        block_rows, block_keys, shortest = row.block_rows, row.block_keys, row.shortest_split
    bundles, blocks = problem.heads // members, max(ceil_div(problem.batch, BLOCK_REQUESTS.value), 1)
    in_block = max(min(problem.batch, BLOCK_REQUESTS.value), 1)
    # The tiles of a block in a typical step. Programs take further ones in turn.
    tiles = in_block * ceil_div(min(_mean_queries(call), most) * members, block_rows)
    if step.cu_seqlens_q is not None and fewest > 1:
        tiles = ceil_div(problem.queries, block_rows * blocks)
    programs = problem.device.multiprocessors * row.programs * min(blocks, _MOST_FILLINGS) // blocks
    if isinstance(row, DecodeTiles):
        waves = min(ceil_div(tiles * bundles * tuning.WANTED_SPLITS, max(programs, 1)), tuning.MOST_WAVES)
        programs, shortest = programs * waves, shortest * waves
    reach = problem.keys if call.window is None else min(call.window, problem.keys)
    spare = max(min(programs // bundles, tiles * ceil_div(reach, shortest)), 1)
    bundle_entries = spare * min(block_rows, most * members) if spare > 1 else 0
    requests = Requests(
        *(step.cache_seqlens, step.seq_start, step.cu_seqlens_q, call.window),
        *(problem.batch, problem.queries, problem.keys),
        step.seq_start.shape[1] if step.seq_start is not None and step.seq_start.ndim == 2 else 1,
        *(problem.heads, problem.group, members, fewest, most, spare, shortest, bundle_entries),
    )
    config = make_config(problem, block_rows, block_keys, step.q, step.k_cache, step.v_cache, call.out)
    partials = empty_partials(recorder, blocks * bundles * bundle_entries, config.value_width)
    lanes = 32 if problem.batch <= 32 else BLOCK_REQUESTS.value
    jobs = (tiles + spare) * bundles
    arguments = (gate_view(step.g_cache), view(call.out), call.lse, partials, *requests, *call.pool, call.logit_options)
    if isinstance(row, Pipeline):
        _launch_pipelined(call, row, config, blocks * jobs, *arguments, lanes)
    else:
        launch_early(
            recorder,
            decode_kernel,
            (jobs, blocks),
            *(*map(view, step[:3]), *arguments, lanes, fewest > 1, config),
            num_warps=row.warps,
            num_stages=row.stages,
            enable_fp_fusion=True,
        )
    _launch_merge(call, requests, partials, blocks, lanes, config, typical_splits=spare // min(tiles, in_block))


def _launch_pipelined(call: _Call, row: Pipeline, config: Config, jobs: int, *arguments: Any) -> None:
    step, gated = call.step, call.step.g_cache is not None
    copied_rows = _copied_rows(step, row.block_streamed)
    launch_early(
        call.recorder,
        find_kernel(f"{__package__}.decode_sm90:decode_kernel_sm90"),
        min(jobs, call.problem.device.multiprocessors * row.programs),
        gluon_descriptor(step.q, RESIDENT_TOKENS // 2),
        *[gluon_descriptor(x, copied_rows, whole_tile=copied_rows == row.block_streamed) for x in step[1:3]],
        *arguments,
        1 if step.block_table is None or step.block_table.shape[1] <= 1 else copied_rows,
        pipelined_config(config, call.problem, row, resident_bias=gated, streamed_bias=gated, trailing_masks=True),
        num_warps=4,
        maxnreg=FIRST_REGISTERS[row.programs],
        enable_fp_fusion=False,  # `softmax.py` says why.
    )


def _launch_merge(
    call: _Call, requests: Requests, partials: Partials, blocks: int, lanes: int, config: Config, typical_splits: int
) -> None:
    problem, (block_splits, warps) = call.problem, combine_tile(typical_splits)
    bundles = problem.heads // requests.members
    rows = min(call.out.shape[:2].numel() * requests.members, requests.bundle_entries // 2)
    programs = max(min(rows, problem.device.multiprocessors * _MERGING_WARPS // (warps * bundles * blocks)), 1)
    launch_early(
        *(call.recorder, merge_kernel, (programs * bundles, blocks), call.out, call.lse, partials, *requests),
        *(lanes, block_splits, call.step.g_cache is not None, config),
        num_warps=warps,
        enable_fp_fusion=True,
    )
