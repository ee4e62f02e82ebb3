"""Connects the launcher to `torch.compile`. Triton is imported at the first launch."""

from typing import Any

import torch
from torch import Tensor

from ._dispatch import OP_NAMESPACE, is_traced


def score(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Takes `_score`'s arguments. An eager call goes around the operator, which costs the host far more."""
    return _score_op(q, *others) if is_traced(q) else _score(q, *others)


def _score(
    q: Tensor,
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
    trim_causal_tail: bool,
) -> tuple[Tensor, Tensor]:
    from . import _launch

    scores, row_k_seqlens = _empty_outputs(q, width)
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset)
    _launch.score(*tensors, max_q_seqlen, causal, raw_k_seqlens, compress_ratio, scores, row_k_seqlens)
    if not trim_causal_tail:
        _launch.fill_tails(scores, row_k_seqlens)
    return scores, row_k_seqlens


def _empty_outputs(q: Tensor, width: int) -> tuple[Tensor, Tensor]:
    rows = q.shape[0]
    return q.new_empty((rows, width), dtype=torch.float32), q.new_empty((rows,), dtype=torch.int32)


_score_op = torch.library.custom_op(f"{OP_NAMESPACE}::score", _score, mutates_args=())


@_score_op.register_fake
def _score_fake(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    max_q_seqlen: int | None,
    width: int,
    *_: object,
) -> tuple[Tensor, Tensor]:
    return _empty_outputs(q, width)
