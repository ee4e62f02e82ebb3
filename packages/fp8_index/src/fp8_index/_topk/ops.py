"""Connects the selections to `torch.compile`. An eager call goes around the operators, which cost the host far more."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._common.dispatch import OP_NAMESPACE, is_traced
from .._common.interpreter import check_interpreter
from .._score import checks


def topk(scores: Tensor, k: int, lengths: Tensor | None, out: Tensor | None) -> Tensor:
    if is_traced(scores, lengths, out):
        result = _topk_op(scores, k, lengths)
    elif out is None or _shares_storage(out, scores) or (lengths is not None and _shares_storage(out, lengths)):
        result = _topk(scores, k, lengths)
    else:
        increment_version(out)  # An earlier operation may have saved it for its backward pass.
        return _topk_into(scores, lengths, out)
    return result if out is None else out.copy_(result)


def score_and_select(q: Tensor, *others: Any) -> Tensor:
    """Takes `_score_and_select`'s arguments."""
    if is_traced(q, *others):
        return _score_and_select_op(q, *others)
    return _score_and_select(q, *others)


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _topk(scores: Tensor, k: int, lengths: Tensor | None) -> Tensor:
    return _topk_into(scores, lengths, _empty_output(scores, k))


def _topk_into(scores: Tensor, lengths: Tensor | None, out: Tensor) -> Tensor:
    from . import launch as topk_launch

    check_interpreter("topk")
    rows, width = scores.shape
    topk_launch.topk(scores, lengths, width, topk_launch.plan_rounds(out.device, rows, width, out.shape[1]), 0, out)
    return out


def _score_and_select(
    q: Tensor,
    k: int,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    max_q_seqlen: int | None,
    width: int,
    causal: bool,
    raw_k_seqlens: Tensor | None,
    compress_ratio: int,
    workspace_bytes: int,
    skip_short_rows: bool,
) -> Tensor:
    from .._score import launch as score_launch
    from . import launch as topk_launch

    check_interpreter("fp8_index_topk", torch.float8_e4m3fn)
    out = _empty_output(q, k)
    if out.numel() == 0:
        return out
    rows, padded_width = q.shape[0], topk_launch.whole_runs(width)
    rounds = topk_launch.plan_rounds(q.device, rows, width, k)
    row_bytes = 4 * padded_width + topk_launch.scratch_bytes_per_row(rounds, k)
    checks.check_workspace(workspace_bytes, row_bytes)
    # Windows of equal size, so that the last is not too small to fill the GPU.
    windows = -(-rows // (workspace_bytes // row_bytes)) if row_bytes else 1
    window = -(-rows // windows)

    batch = score_launch.Batch(
        cu_seqlen_q, k_seqlens, block_offset, max_q_seqlen, causal, raw_k_seqlens, compress_ratio
    )
    unscored = k if skip_short_rows else 0
    scores, counts, part = q_s.new_empty((window, padded_width)), out.new_empty((window,)), out
    for first in range(0, rows, window):
        if windows > 1:
            scores, part = scores[: rows - first], out[first : first + window]
        score_launch.score(q, q_s, k_cache, k_s_cache, batch, scores, counts, first, unscored)
        topk_launch.topk(scores, counts, width, rounds, unscored, part)
    return out


def _empty_output(rows: Tensor, k: int, *_: object) -> Tensor:
    return rows.new_empty((rows.shape[0], k), dtype=torch.int32)


_topk_op = torch.library.custom_op(f"{OP_NAMESPACE}::topk", _topk, mutates_args=())
_topk_op.register_fake(_empty_output)
_score_and_select_op = torch.library.custom_op(f"{OP_NAMESPACE}::score_and_select", _score_and_select, mutates_args=())
_score_and_select_op.register_fake(_empty_output)
