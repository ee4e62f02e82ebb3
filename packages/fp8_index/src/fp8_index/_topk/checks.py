"""Refusals of the selections, and their messages."""

import torch
from torch import Tensor

from .._cache.checks import check_writable
from .._common.arguments import FLOATS, INDICES, KERNEL_FLOATS, check_flag, check_int, check_shape, check_tensor
from .._common.launch_cache import Tensors
from .._score.checks import check_at_most_columns, check_scoring
from .._score.ops import Options as ScoreOptions
from .ops import ScoreAndSelectOptions

_MOST_SLOTS = 1 << 31


def check_topk(scores: Tensor, k: int, lengths: Tensor | None, out: Tensor | None) -> None:
    check_tensor("scores", scores, FLOATS)
    check_shape("scores", scores, "M, N", (None, None))
    check_int("k", k, 0)
    if lengths is not None:
        check_tensor("lengths", lengths, INDICES, scores.device)
        check_shape("lengths", lengths, "M", (scores.shape[0],))
    if out is not None:
        check_tensor("out", out, (torch.int32,), scores.device)
        check_shape("out", out, "M, k", (scores.shape[0], k))
        check_writable("out", out)


def check_kernel_limits(scores: Tensor, k: int) -> None:
    check_tensor("scores", scores, KERNEL_FLOATS)
    check_at_most_columns("the width of scores", scores.shape[1])
    check_at_most_columns("k", k)


def check_score_and_select(tensors: Tensors, options: ScoreAndSelectOptions) -> None:
    check_scoring(tensors, ScoreOptions(options.max_q_seqlen, options.width, options.causal, options.compress_ratio))
    check_int("k", options.k, 0)
    check_int("workspace_bytes", options.workspace_bytes, 1)
    check_flag("skip_short_rows", options.skip_short_rows)
    check_flag("as_slots", options.as_slots)
    if options.as_slots and (slots := tensors[2].shape[0] * tensors[2].shape[1]) > _MOST_SLOTS:
        raise ValueError(f"k_cache must have at most {_MOST_SLOTS} slots for as_slots, which are int32, got {slots}")


def check_workspace(workspace_bytes: int, row_bytes: int) -> None:
    if workspace_bytes < row_bytes:
        raise ValueError(
            f"workspace_bytes must be at least {row_bytes}, for one row of max_k_seqlen scores, got {workspace_bytes}"
        )
