"""Grids and launches of the scoring."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache import packed
from .._cache.launch import flatten_leading
from .._common.gluon import has_gluon
from .._common.interpreter import check_interpreter, is_interpreted
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two, padded_width
from . import tuning
from .kernels.fill_tails import fill_tails_kernel
from .kernels.operands import Queries
from .kernels.prepare_schedule import prepare_schedule_kernel
from .kernels.schedule import SETUP_STEPS
from .kernels.score import score_kernel
from .kernels.share import IndexStrides
from .ops import ScheduleOptions

_TAIL_COLUMNS = 4096
_LARGEST_INT32 = (1 << 31) - 1


class Progression(NamedTuple):
    """Stands for the index tensor whose entry i is `first + i * step`, and saves the launch that would fill it."""

    first: int
    step: int = 0


class Visibility(NamedTuple):
    """Which keys each row sees."""

    cu_seqlen_q: Tensor | Progression
    k_seqlens: Tensor | Progression
    block_offset: Tensor | None
    """`None` for one request whose keys are the cache's only page, of any size."""
    max_q_seqlen: int | None
    causal: bool = False
    raw_k_seqlens: Tensor | None = None
    compress_ratio: int = 1
    row_starts: Tensor | Progression = Progression(0)
    row_ends: Tensor | Progression = Progression(0)
    """If a tensor, each row's range of keys replaces the causal rule."""
    relative: bool = False
    """For flat keys with ranges: whether a row's columns and its count start at its first key."""


class Config(NamedTuple):
    """What the kernel is compiled for. A cache keeps its layout for life, and constant strides cost no instructions."""

    heads: int
    head_size: int
    page_size: int
    """0 for flat keys, without a page table."""
    stride_key_page: int
    stride_key: int
    stride_feature: int
    stride_scale_page: int
    stride_scale: int
    block_queries: int
    block_heads: int
    block_keys: int
    block_requests: int
    stages: int
    split_sum: bool
    relative: bool


class LineConfig(NamedTuple):
    """The fields of `Config` that measuring the line of steps needs."""

    block_queries: int
    block_keys: int
    block_requests: int


def prepare_schedule(
    recorder: Recorder, cu_seqlen_q: Tensor, k_seqlens: Tensor, schedule: Tensor, options: ScheduleOptions
) -> None:
    check_interpreter("prepare_schedule")
    tiles = options.tiles(recorder.device)
    block_queries = _block_queries(tiles, options.max_q_seqlen, padded_width(options.heads))
    recorder.launch(
        prepare_schedule_kernel,
        schedule.shape[0],
        *(*_with_stride(cu_seqlen_q), *_with_stride(k_seqlens), k_seqlens.shape[0], tiles.fewest_steps, schedule),
        CONFIG=LineConfig(block_queries, tiles.keys, tiles.requests),
        num_warps=4,
        enable_fp_fusion=False,
    )


def forward(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("fp8_index", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, table, raw_k_seqlens, schedule, *others = arguments
    scores, counts, options = others
    visibility = Visibility(
        cu_seqlen_q, k_seqlens, table, options.max_q_seqlen, options.causal, raw_k_seqlens, options.compress_ratio
    )
    score(recorder, q, q_s, k_cache, k_s_cache, visibility, scores, counts, schedule=schedule)
    if not options.trim_causal_tail:
        fill_tails(recorder, scores, counts)


def forward_flat(recorder: Recorder, *arguments: Any) -> None:
    """Keys without pages, and a range of them for each row."""
    check_interpreter("fp8_mqa_logits", torch.float8_e4m3fn)
    q, q_s, k, k_s, starts, ends, scores, options = arguments
    rows, keys, relative = q.shape[0], k.shape[0], options.max_seqlen_k > 0
    counts = recorder.empty((rows,), torch.int32)
    visibility = Visibility(
        Progression(0, rows), Progression(keys), None, rows, row_starts=starts, row_ends=ends, relative=relative
    )
    score(recorder, q, q_s, k[None], k_s[None], visibility, scores, counts)
    if options.clean:
        fill_tails(recorder, scores, counts, None if relative else starts)


def forward_uniform(recorder: Recorder, *arguments: Any) -> None:
    """Requests with equal numbers of queries. Each row sees up to its end, or by the causal rule if there are none.

    A q of four axes marks DeepGEMM's form: the cache is packed, and `k_seqlens` may hold the ends, as `[B, Q]`.
    """
    check_interpreter("fp8_paged_mqa_logits", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, k_seqlens, table, ends, scores, options = arguments
    rows = scores.shape[0]
    if rows == 0:
        return
    queries = rows // max(k_seqlens.shape[0], 1)
    if q.ndim == 4:
        q, (k_cache, k_s_cache) = flatten_leading(recorder, q, 1), packed.split(k_cache)
        if k_seqlens.ndim == 2:
            k_seqlens, ends = k_seqlens[:, -1], flatten_leading(recorder, k_seqlens, 1) if queries > 1 else None
    counts = recorder.empty((rows,), torch.int32)
    row_ends = Progression(0) if ends is None else ends
    visibility = Visibility(Progression(0, queries), k_seqlens, table, queries, causal=True, row_ends=row_ends)
    score(recorder, q, q_s, k_cache, k_s_cache, visibility, scores, counts)
    if options.clean:
        fill_tails(recorder, scores, counts)


def score(
    recorder: Recorder,
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    visibility: Visibility,
    scores: Tensor,
    counts: Tensor,
    earlier_rows: int = 0,
    unscored: int = 0,
    schedule: Tensor | None = None,
) -> None:
    """Write how many keys each row sees, and its scores for them. Both outputs are contiguous.

    They may hold only some of the rows, those after the first `earlier_rows`. The scores of a row that sees at most
    `unscored` keys may be left unwritten.
    """
    all_rows, heads, head_size = q.shape
    rows, width = scores.shape
    if rows == 0:
        return
    relative_width = None
    if visibility.relative:
        width, relative_width = k_cache.shape[1], width
    if earlier_rows:
        q, q_s = q[earlier_rows:], q_s[earlier_rows:]
    device, table = recorder.device, visibility.block_offset
    if not device.has_fp8:
        q, k_cache = q.view(torch.uint8), k_cache.view(torch.uint8)
    (pages, page_size, _), key_strides, scale_strides = k_cache.shape, k_cache.stride(), k_s_cache.stride()
    if table is None:
        table, page_size, requests, max_pages = counts[None], 0, 1, 1  # The table is never read.
        key_strides, scale_strides = (0, *key_strides[1:]), (0, scale_strides[1])
    else:
        requests, max_pages = table.shape
    token_counts = visibility.k_seqlens if visibility.raw_k_seqlens is None else visibility.raw_k_seqlens
    indices = (
        visibility.cu_seqlen_q,
        visibility.k_seqlens,
        token_counts,
        table,
        visibility.row_starts,
        visibility.row_ends,
    )
    index_arguments, index_strides = zip(*map(_with_stride, indices), strict=True)

    # The whole batch chooses the tile, so that a window of its rows gets the same bits.
    queries = min(visibility.max_q_seqlen or ceil_div(all_rows, max(requests, 1)), all_rows)
    block_heads = padded_width(heads)
    can_be_direct = _can_be_direct(k_cache, key_strides) and (device.is_hopper or is_interpreted())
    tiles = tuning.select_tiles(device, queries * block_heads, can_be_direct)
    if tiles.stages == 0 and not can_be_direct:  # Compiling Gluon for another GPU would abort the process.
        raise ValueError(f"{tiles} was selected, but the Hopper kernel cannot run this call")
    block_queries = _block_queries(tiles, queries, block_heads)
    most_query_tiles = (rows + requests * (block_queries - 1)) // block_queries
    most_steps = most_query_tiles * (SETUP_STEPS.value + ceil_div(width, tiles.keys))
    layout = (heads, head_size, page_size, *key_strides, *scale_strides)
    tile = (block_queries, block_heads, tiles.keys, tiles.requests, tiles.stages, tiles.split_sum)
    # A schedule would give a window's rows to a few programs, and one request is measured as fast as a split is read.
    if schedule is not None and schedule.shape[0] > 0 and rows == all_rows and requests > 1:
        schedule, programs = recorder.contiguous(schedule), schedule.shape[0]
    else:
        schedule, programs = None, device.multiprocessors * tiles.programs_per_multiprocessor
    recorder.launch(
        _kernel(tiles),
        min(programs, most_steps // tiles.fewest_steps + 1),
        *(Queries._make((q, *q.stride(), q_s, *q_s.stride())), (k_cache, k_s_cache)),
        *(*index_arguments, IndexStrides(*index_strides), table.stride(0), scores, counts),
        *(rows, earlier_rows, all_rows - earlier_rows - rows, unscored, width, requests, pages, max_pages),
        causal=int(visibility.causal),
        compress_ratio=min(visibility.compress_ratio, _LARGEST_INT32),
        fewest_steps=tiles.fewest_steps,
        relative_width=relative_width,
        schedule=schedule,
        CONFIG=Config._make((*layout, *tile, visibility.relative)),
        num_warps=tiles.warps,
        enable_fp_fusion=True,
    )


def fill_tails(recorder: Recorder, scores: Tensor, counts: Tensor, row_starts: Tensor | None = None) -> None:
    """Write `-inf` to the columns that each row does not see."""
    rows, width = scores.shape
    if programs := rows * ceil_div(width, _TAIL_COLUMNS):
        arguments = (scores, *_with_stride(Progression(0) if row_starts is None else row_starts), counts, width)
        recorder.launch(fill_tails_kernel, programs, *arguments, _TAIL_COLUMNS, num_warps=4, enable_fp_fusion=False)


def _block_queries(tiles: tuning.Tiles, queries: int, block_heads: int) -> int:
    return min(next_power_of_two(queries), max(tiles.columns // block_heads, 1))


def _can_be_direct(k_cache: Tensor, strides: tuple[int, ...]) -> bool:
    aligned = strides[2] == 1 and (strides[0] | strides[1] | k_cache.data_ptr()) % 16 == 0
    return has_gluon() and aligned and k_cache.shape[2] in (64, 128) and k_cache.numel() > 0


def _kernel(tiles: tuning.Tiles) -> Any:
    if tiles.stages > 0:
        return score_kernel
    from .kernels.score_sm90 import score_kernel_sm90

    return score_kernel_sm90


def _with_stride(indices: Tensor | Progression) -> tuple[Tensor | int, int]:
    return indices if isinstance(indices, Progression) else (indices, indices.stride(-1))
