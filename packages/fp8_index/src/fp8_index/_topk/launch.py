"""The rounds of the top-k, the windows of the scoring that feeds it, and their launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.device import DeviceInfo
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from .._score.launch import Visibility, score
from . import checks, tuning
from .kernels.streamed_topk import streamed_topk_kernel
from .kernels.to_slots import to_slots_kernel
from .kernels.topk import topk_kernel
from .ops import Options

_RUN = 4
"""The scores in one vector load. Rows load that way if their starts and their width are multiples of it."""
_STREAMED_BLOCK = 4096
_SLOTS_BLOCK = 1024
_BYTES_PER_WINNER = 8


class Round(NamedTuple):
    tiles: tuning.Tiles
    chunks: int
    """How many a row is cut into. Only the last round has one."""


class Selection(NamedTuple):
    """Chooses among each row's first `width` scores. Rows of at most `unscored` take every column, without a look."""

    width: int
    rounds: list[Round]
    winners: list[tuple[Tensor, Tensor]]
    """Scratch memory for the columns and the scores that each round but the last passes on."""
    unscored: int = 0


def forward(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    check_interpreter("topk")
    if out.numel() == 0:
        return
    rows, width = scores.shape
    rounds = split_into_rounds(recorder.device, rows, width, options.k)
    selection = Selection(width, rounds, _empty_winners(recorder, rows, rounds, options.k))
    (topk if rounds else streamed_topk)(recorder, scores, lengths, out, selection)


def forward_into(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    recorder.mark_written(out)
    forward(recorder, scores, lengths, out, options)


def score_and_select(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("fp8_index_topk", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, table, raw_k_seqlens, schedule, out, options = arguments
    if out.numel() == 0:
        return
    (rows, k), padded_width = out.shape, round_up(options.width, _RUN)
    rounds = split_into_rounds(recorder.device, rows, options.width, k)
    row_bytes = 4 * padded_width + _BYTES_PER_WINNER * sum(_winners_per_row(rounds, k))
    checks.check_workspace(options.workspace_bytes, row_bytes)
    # Windows of equal size, so that the last is not too small to fill the GPU.
    windows = ceil_div(rows, options.workspace_bytes // row_bytes) if row_bytes else 1
    window = ceil_div(rows, windows)

    # Scratch memory is held until the call ends, so all windows share it.
    scores, counts = recorder.empty((window, padded_width), torch.float32), recorder.empty((window,), torch.int32)
    unscored = k if options.skip_short_rows else 0
    selection = Selection(options.width, rounds, _empty_winners(recorder, window, rounds, k), unscored)
    visibility = Visibility(
        cu_seqlen_q, k_seqlens, table, options.max_q_seqlen, options.causal, raw_k_seqlens, options.compress_ratio
    )
    for first in range(0, rows, window):
        score(
            recorder, q, q_s, k_cache, k_s_cache, visibility, scores[: rows - first], counts, first, unscored, schedule
        )
        (topk if rounds else streamed_topk)(recorder, scores, counts, out[first : first + window], selection)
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


def split_into_rounds(device: DeviceInfo, rows: int, width: int, k: int) -> list[Round]:
    """No rounds at all stands for the streamed kernel."""
    first = tuning.select_first_round(device, rows, width, k)
    if width <= first.columns:
        return [Round(first, 1)]
    if 4 * k > first.columns:
        return []
    rounds = []
    while True:
        rounds.append(Round(first, ceil_div(width, first.columns)))
        width = rounds[-1].chunks * k
        last = tuning.select_last_round(width)
        if width <= last.columns:
            return [*rounds, Round(last, 1)]


def topk(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, selection: Selection) -> None:
    (rows, k), device, limits = out.shape, recorder.device, _limits(lengths, selection.width)
    columns, first_chunk = out, selection.rounds[0].tiles.columns  # The first round reads no columns.
    outputs = [*selection.winners, (out, out.view(torch.float32))]  # The last round writes no scores.
    for earlier_rounds, (tiles, chunks) in enumerate(selection.rounds):
        winners, winner_scores = outputs[earlier_rounds]
        run = _RUN if _has_whole_runs(scores) else 1
        recorder.launch(
            topk_kernel,
            rows * chunks,
            *(scores, scores.stride(0) // run, scores.stride(1), *limits, columns),
            *(winners, *winners.stride(), winner_scores, k, chunks, earlier_rounds, first_chunk),
            *(selection.unscored, tiles.guesses, tiles.lookahead * device.multiprocessors),
            CHUNK=tiles.columns,
            HALVINGS=tiles.halvings,
            THREADS=32 * tiles.warps,
            RUN=run,
            PREFETCH=tiles.lookahead > 0 and device.is_hopper and run == _RUN and scores.dtype == torch.float32,
            num_warps=tiles.warps,
            enable_fp_fusion=True,
        )
        scores, columns = winner_scores, winners


def streamed_topk(
    recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, selection: Selection
) -> None:
    rows, k = out.shape
    arguments = (
        scores,
        *scores.stride(),
        *_limits(lengths, selection.width),
        out,
        *out.stride(),
        k,
        selection.unscored,
    )
    recorder.launch(streamed_topk_kernel, rows, *arguments, BLOCK=_STREAMED_BLOCK, num_warps=8, enable_fp_fusion=False)


def _winners_per_row(rounds: list[Round], k: int) -> list[int]:
    return [round_up(chunks * k, _RUN) for _, chunks in rounds[:-1]]


def _empty_winners(recorder: Recorder, rows: int, rounds: list[Round], k: int) -> list[tuple[Tensor, Tensor]]:
    shapes = [(rows, winners) for winners in _winners_per_row(rounds, k)]
    return [(recorder.empty(shape, torch.int32), recorder.empty(shape, torch.float32)) for shape in shapes]


def _limits(lengths: Tensor | None, width: int) -> tuple[Tensor | int, int, int]:
    return (width, 0, width) if lengths is None else (lengths, lengths.stride(0), width)


def _has_whole_runs(scores: Tensor) -> bool:
    stride_row, stride_column = scores.stride()
    return stride_column == 1 and stride_row % _RUN == scores.shape[1] % _RUN == scores.data_ptr() % 16 == 0
