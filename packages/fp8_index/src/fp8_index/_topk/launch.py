"""Chooses the top-k's kernel, and cuts the scoring that feeds it into windows."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.device import DeviceInfo
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from .._score.launch import Visibility, score
from . import checks, launch_filter, tuning
from .kernels.streamed_topk import streamed_topk_kernel
from .kernels.to_slots import to_slots_kernel
from .kernels.topk import topk_kernel
from .ops import Options

_RUN = 4
"""The scores in one vector load. Rows load that way if their starts and their width are multiples of it."""
_STREAMED_BLOCK = 4096
_SLOTS_BLOCK = 1024


def forward(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    check_interpreter("topk")
    if out.numel() == 0:
        return
    rows, width = scores.shape
    row = tuning.select_row(recorder.device, rows, width, options.k)
    _select(_launcher(recorder, row, rows, width, options.k), scores, lengths, out, width, unscored=0)


def forward_into(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    recorder.mark_written(out)
    forward(recorder, scores, lengths, out, options)


def score_and_select(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("fp8_index_topk", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, table, raw_k_seqlens, schedule, out, options = arguments
    if out.numel() == 0:
        return
    (rows, k), width = out.shape, options.width
    row, most_rows = _fit_workspace(recorder.device, rows, width, k, options.workspace_bytes)
    # Windows of equal size, so that the last is not too small to fill the GPU.
    window = ceil_div(rows, ceil_div(rows, most_rows))

    # Scratch memory is held until the call ends, so all windows share it.
    scores = recorder.empty((window, round_up(width, _RUN)), torch.float32)
    counts = recorder.empty((window,), torch.int32)
    launch, unscored = _launcher(recorder, row, window, width, k), k if options.skip_short_rows else 0
    visibility = Visibility(
        cu_seqlen_q, k_seqlens, table, options.max_q_seqlen, options.causal, raw_k_seqlens, options.compress_ratio
    )
    for first in range(0, rows, window):
        own_scores = scores[: rows - first]
        score(recorder, q, q_s, k_cache, k_s_cache, visibility, own_scores, counts, first, unscored, schedule)
        _select(launch, scores, counts, out[first : first + window], width, unscored)
    if options.as_slots:
        to_slots(recorder, out, cu_seqlen_q, table, k_cache)


def to_slots(recorder: Recorder, keys: Tensor, cu_seqlen_q: Tensor, table: Tensor, k_cache: Tensor) -> None:
    (rows, k), (requests, max_pages), (pages, page_size, _) = keys.shape, table.shape, k_cache.shape
    recorder.launch(
        to_slots_kernel,
        rows * ceil_div(k, _SLOTS_BLOCK),
        *(keys, k, cu_seqlen_q, cu_seqlen_q.stride(0), table, *table.stride(), requests, pages, max_pages),
        PAGE_SIZE=page_size,
        BLOCK=_SLOTS_BLOCK,
        num_warps=4,
        enable_fp_fusion=False,
    )


def _fit_workspace(device: DeviceInfo, rows: int, width: int, k: int, workspace_bytes: int) -> tuple[tuning.Row, int]:
    """How to select, and how many rows of scores then fit."""
    row_bytes = 4 * round_up(width, _RUN)
    checks.check_workspace(workspace_bytes, row_bytes)
    rows = min(workspace_bytes // row_bytes, rows) if row_bytes else rows
    for typical_rows in (rows, sys.maxsize):  # The filter for many rows needs the least scratch memory.
        row = tuning.select_row(device, typical_rows, width, k)
        if not isinstance(row, tuning.Filter):
            return row, rows
        if beside_scratch := launch_filter.count_rows(device, row, width, k, row_bytes, workspace_bytes):
            return row, beside_scratch
    return None, rows


def _launcher(recorder: Recorder, row: tuning.Row, rows: int, width: int, k: int) -> Callable[..., None]:
    """For up to so many `rows`. It takes what `_select` gives it."""
    if isinstance(row, tuning.Filter):
        return launch_filter.launcher(recorder, row, rows, width, k)
    if row is None:
        kernel, options = streamed_topk_kernel, {"BLOCK": _STREAMED_BLOCK, "num_warps": 8}
    else:
        tile = {"COLUMNS": row.columns, "HALVINGS": row.halvings, "THREADS": 32 * row.warps}
        kernel, options = topk_kernel, {**tile, "guesses": row.guesses, "num_warps": row.warps}
    return partial(_launch_for_each_row, partial(recorder.launch, kernel, **options))


def _launch_for_each_row(launch: Callable[..., None], arguments: tuple[Any, ...], out: Tensor, run: int) -> None:
    launch(len(out), *arguments, out, *out.stride(), RUN=run, enable_fp_fusion=True)


def _select(
    launch: Callable[..., None], scores: Tensor, lengths: Tensor | None, out: Tensor, width: int, unscored: int
) -> None:
    """Among each row's first `width` scores. A row of at most `unscored` takes every column, without a look."""
    stride_row, stride_column = scores.stride()
    whole_runs = stride_column == 1 and stride_row % _RUN == scores.shape[1] % _RUN == scores.data_ptr() % 16 == 0
    run, limits = _RUN if whole_runs else 1, (width, 0) if lengths is None else (lengths, lengths.stride(0))
    launch((scores, stride_row // run, stride_column, *limits, width, out.shape[1], unscored), out, run)
