"""The rounds of the top-k, and their launches."""

import torch
from torch import Tensor

from .._common.device import device_info, on_device
from . import tuning
from .kernels.streamed_topk import streamed_topk_kernel
from .kernels.topk import topk_kernel
from .tuning import Chunks

RUN = 4
"""The scores in one vector load. Rows load that way if their starts and their width are multiples of it."""
_STREAMED_BLOCK = 4096
_BYTES_PER_WINNER = 8


def plan_rounds(device: torch.device, rows: int, width: int, k: int) -> list[tuple[Chunks, int]]:
    """Each round's chunks, and their number per row. No rounds at all stands for the streamed kernel."""
    first = tuning.select_first_round(device_info(device), rows, width, k)
    if width <= first.columns:
        return [(first, 1)]
    if 4 * k > first.columns:
        return []
    rounds = []
    while True:
        rounds.append((first, -(-width // first.columns)))
        width = rounds[-1][1] * k
        last = tuning.select_last_round(width)
        if width <= last.columns:
            return [*rounds, (last, 1)]


def scratch_bytes_per_row(rounds: list[tuple[Chunks, int]], k: int) -> int:
    return sum(whole_runs(chunks * k) * _BYTES_PER_WINNER for _, chunks in rounds[:-1])


def whole_runs(columns: int) -> int:
    return -(-columns // RUN) * RUN


def topk(
    scores: Tensor, lengths: Tensor | None, width: int, rounds: list[tuple[Chunks, int]], unscored: int, out: Tensor
) -> None:
    """Select among each row's first `width` scores. Rows of at most `unscored` take every column, without a look."""
    rows, k = out.shape
    if out.numel() == 0:
        return
    limits = (width, 0, width) if lengths is None else (lengths, lengths.stride(0), width)
    with on_device(out.device):
        if not rounds:
            streamed_topk_kernel[(rows,)](
                *(scores, *scores.stride(), *limits, out, *out.stride(), k, unscored),
                BLOCK=_STREAMED_BLOCK,
                num_warps=8,
                enable_fp_fusion=False,
            )
            return
        device = device_info(out.device)
        columns = out  # The first round reads none.
        for earlier_rounds, (tiles, chunks) in enumerate(rounds):
            if chunks > 1:
                winners = out.new_empty((rows, whole_runs(chunks * k)))
                winner_scores = torch.empty_like(winners, dtype=torch.float32)
            else:
                winners, winner_scores = out, out.view(torch.float32)  # The last round writes no scores.
            run = RUN if _has_whole_runs(scores) else 1
            prefetch = tiles.lookahead > 0 and device.is_hopper and run == RUN and scores.dtype == torch.float32
            topk_kernel[(rows * chunks,)](
                *(scores, scores.stride(0) // run, scores.stride(1), *limits, columns),
                *(winners, *winners.stride(), winner_scores, k, chunks, earlier_rounds, rounds[0][0].columns),
                *(unscored, tiles.guesses, tiles.lookahead * device.multiprocessors),
                CHUNK=tiles.columns,
                HALVINGS=tiles.halvings,
                THREADS=32 * tiles.warps,
                RUN=run,
                PREFETCH=prefetch,
                num_warps=tiles.warps,
                enable_fp_fusion=True,
            )
            scores, columns = winner_scores, winners


def _has_whole_runs(scores: Tensor) -> bool:
    stride_row, stride_column = scores.stride()
    return stride_column == 1 and stride_row % RUN == scores.shape[1] % RUN == scores.data_ptr() % 16 == 0
