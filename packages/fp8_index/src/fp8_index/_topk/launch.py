"""The rounds of the top-k, the windows of the scoring that feeds it, and their launches."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.early_start import launch_early
from .._common.device import DeviceInfo
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from .._score.launch import Visibility, score
from . import checks, tuning
from .kernels.candidates import STEP
from .kernels.filtered_topk import MOST_SEGMENTS, filter_kernel, select_kernel
from .kernels.streamed_topk import streamed_topk_kernel
from .kernels.to_slots import to_slots_kernel
from .kernels.topk import topk_kernel
from .ops import Options

_RUN = 4
"""The scores in one vector load. Rows load that way if their starts and their width are multiples of it."""
_STREAMED_BLOCK = 4096
_SLOTS_BLOCK = 1024
_FILTERED_AT_ONCE = 8192
"""The scores whose filters fit a multiprocessor's registers without spills."""
_REGISTERS = 65536
"""Of a multiprocessor."""
_BYTES_PER_WINNER = 8
_ROOM_DEVIATIONS = 8
"""Generous, because a segment that overflows costs a search of the whole row."""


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
    filter: tuning.Filter | None = None
    """Takes the place of rounds."""
    candidates: tuple[Tensor, Tensor | None] | None = None
    """Scratch memory for the filter's candidates and tallies."""


def forward(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    check_interpreter("topk")
    if out.numel() == 0:
        return
    rows, width = scores.shape
    selection = _with_scratch(recorder, _plan(recorder.device, rows, width, options.k), rows, options.k)
    _select(recorder, scores, lengths, out, selection)


def forward_into(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, options: Options) -> None:
    recorder.mark_written(out)
    forward(recorder, scores, lengths, out, options)


def score_and_select(recorder: Recorder, *arguments: Any) -> None:
    check_interpreter("fp8_index_topk", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, table, raw_k_seqlens, schedule, out, options = arguments
    if out.numel() == 0:
        return
    (rows, k), padded_width = out.shape, round_up(options.width, _RUN)
    selection = _plan(recorder.device, rows, options.width, k)
    scratch_bytes = _scratch_bytes_per_row(selection, k)
    row_bytes = 4 * padded_width + scratch_bytes
    checks.check_workspace(options.workspace_bytes, row_bytes)
    most_rows = options.workspace_bytes // row_bytes if row_bytes else rows
    if most_rows > (sharing := _rows_with_scratch(recorder.device, selection, rows)):
        most_rows = (options.workspace_bytes - sharing * scratch_bytes) // (4 * padded_width)
    # Windows of equal size, so that the last is not too small to fill the GPU.
    windows = ceil_div(rows, most_rows)
    window = ceil_div(rows, windows)

    # Scratch memory is held until the call ends, so all windows share it.
    scores, counts = recorder.empty((window, padded_width), torch.float32), recorder.empty((window,), torch.int32)
    unscored = k if options.skip_short_rows else 0
    selection = _with_scratch(recorder, selection, window, k)._replace(unscored=unscored)
    visibility = Visibility(
        cu_seqlen_q, k_seqlens, table, options.max_q_seqlen, options.causal, raw_k_seqlens, options.compress_ratio
    )
    for first in range(0, rows, window):
        own_scores = scores[: rows - first]
        score(recorder, q, q_s, k_cache, k_s_cache, visibility, own_scores, counts, first, unscored, schedule)
        _select(recorder, scores, counts, out[first : first + window], selection)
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


def _plan(device: DeviceInfo, rows: int, width: int, k: int) -> Selection:
    if row := tuning.select_filter(device, rows, width, k):
        return Selection(width, [], [], filter=row)
    return Selection(width, split_into_rounds(device, rows, width, k), [])


def _scratch_bytes_per_row(selection: Selection, k: int) -> int:
    if row := selection.filter:
        return _BYTES_PER_WINNER * _candidates_per_row(row, selection.width, k) + 4 * row.segments
    return _BYTES_PER_WINNER * sum(_winners_per_row(selection.rounds, k))


def _rows_with_scratch(device: DeviceInfo, selection: Selection, rows: int) -> int:
    """Programs that take rows in turn use the same scratch memory for each."""
    row = selection.filter
    return min(rows, row.resident * device.multiprocessors) if row and row.segments == 1 else rows


def _with_scratch(recorder: Recorder, selection: Selection, rows: int, k: int) -> Selection:
    if not (row := selection.filter):
        return selection._replace(winners=_empty_winners(recorder, rows, selection.rounds, k))
    rows = _rows_with_scratch(recorder.device, selection, rows)
    candidates = recorder.empty((rows, _candidates_per_row(row, selection.width, k)), torch.int64)
    tallies = recorder.empty((rows, row.segments), torch.int32) if row.segments > 1 else None
    return selection._replace(candidates=(candidates, tallies))


def _select(recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, selection: Selection) -> None:
    launcher = filtered_topk if selection.filter else topk if selection.rounds else streamed_topk
    launcher(recorder, scores, lengths, out, selection)


def filtered_topk(
    recorder: Recorder, scores: Tensor, lengths: Tensor | None, out: Tensor, selection: Selection
) -> None:
    assert selection.filter
    assert selection.candidates
    (rows, k), row, (candidates, tallies) = out.shape, selection.filter, selection.candidates
    assert 2 * k <= row.capacity, "a later tile must have room beside the winners so far"
    assert row.segments <= MOST_SEGMENTS.value
    device, run = recorder.device, _RUN if _has_whole_runs(scores) else 1
    arguments = (
        *(scores, scores.stride(0) // run, scores.stride(1), *_limits(lengths, selection.width), k, selection.unscored),
        *(candidates, tallies, row.segments, _room(row, selection.width, k) // STEP.value, row.margin),
    )
    launch = partial(
        launch_early,
        recorder,
        BLOCK=row.block,
        SAMPLES=row.samples,
        SAMPLE_RUN=row.sample_run,
        CAPACITY=row.capacity,
        RUN=run,
        enable_fp_fusion=True,
    )
    if tallies is not None:
        resident = max(_FILTERED_AT_ONCE // row.block, 1)
        launch(filter_kernel, rows * row.segments, *arguments, **_warps(device, row.filter_warps, resident))
    programs = min(rows, len(candidates))
    launch(select_kernel, programs, *arguments, out, *out.stride(), rows, **_warps(device, row.warps, row.resident))


def _warps(device: DeviceInfo, warps: int, resident: int) -> dict[str, int]:
    """Launch options. Left alone, the compiler takes so many registers that fewer programs are resident."""
    limit = {"maxnreg": min(_REGISTERS // (32 * warps * resident) // 8 * 8, 255)} if device.vendor == "nvidia" else {}
    return {"WARPS": warps, "num_warps": warps, **limit}


def _room(row: tuning.Filter, width: int, k: int) -> int:
    """The candidates that a segment can hold. All of a row's may lie in one."""
    stretch = round_up(ceil_div(width, row.segments), row.block)
    return min(
        stretch, round_up(max(tuning.most_candidates(row, width, k, _ROOM_DEVIATIONS), row.capacity), STEP.value)
    )


def _candidates_per_row(row: tuning.Filter, width: int, k: int) -> int:
    return row.segments * _room(row, width, k) + round_up(k, STEP.value)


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
