"""Connects the scoring to `torch.compile`. Triton is imported at the first launch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced
from .._common.interpreter import check_interpreter
from .._common.launch_cache import remember
from .._common.transforms import refuse_backward


def score(q: Tensor, *others: Any, key: Hashable | None) -> tuple[Tensor, Tensor]:
    """Takes `_score`'s arguments and the call's `shortcut_key`. An eager call goes around the costly operator."""
    return _score_op(q, *others) if is_traced(q, *others) else _score_and_remember(key, q, *others)


def score_flat(q: Tensor, *others: Any) -> Tensor:
    return _score_flat_op(q, *others) if is_traced(q, *others) else _score_flat(q, *others)


def score_uniform(q: Tensor, *others: Any) -> Tensor:
    return _score_uniform_op(q, *others) if is_traced(q, *others) else _score_uniform(q, *others)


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
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset)
    return _score_and_remember(
        None, *tensors, max_q_seqlen, width, causal, raw_k_seqlens, compress_ratio, trim_causal_tail
    )


def _score_and_remember(key: Hashable | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    from . import launch

    check_interpreter("fp8_index", torch.float8_e4m3fn)
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, *options = arguments
    max_q_seqlen, width, causal, raw_k_seqlens, compress_ratio, trim_causal_tail = options
    scores, row_k_seqlens = _empty_outputs(q, width)
    batch = launch.Batch(cu_seqlen_q, k_seqlens, block_offset, max_q_seqlen, causal, raw_k_seqlens, compress_ratio)
    repeat = launch.score(q, q_s, k_cache, k_s_cache, batch, scores, row_k_seqlens)
    fill_tails = None if trim_causal_tail else launch.fill_tails
    if fill_tails is not None:
        fill_tails(scores, row_k_seqlens)
    if key is not None and repeat is not None:
        remember(key, partial(_shortcut, repeat, fill_tails, width))
    return scores, row_k_seqlens


def _shortcut(
    repeat: Callable[..., None], fill_tails: Callable[..., None] | None, width: int, q: Tensor, *others: Tensor | None
) -> tuple[Tensor, Tensor]:
    q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens = others
    indices = (cu_seqlen_q, k_seqlens, k_seqlens if raw_k_seqlens is None else raw_k_seqlens, block_offset, 0, 0)
    scores, row_k_seqlens = _empty_outputs(q, width)
    repeat(q, q_s, (k_cache, k_s_cache), indices, scores, row_k_seqlens)
    if fill_tails is not None:
        fill_tails(scores, row_k_seqlens)
    return scores, row_k_seqlens


def _score_flat(q: Tensor, q_s: Tensor, k: Tensor, k_s: Tensor, starts: Tensor, ends: Tensor, clean: bool) -> Tensor:
    """Keys without pages, and a range of them for each row."""
    from .launch import Batch, Progression, fill_tails, score

    check_interpreter("fp8_mqa_logits", torch.float8_e4m3fn)
    rows, keys = q.shape[0], k.shape[0]
    scores, row_k_seqlens = _empty_outputs(q, keys)
    batch = Batch(Progression(0, rows), Progression(keys), None, rows, row_starts=starts, row_ends=ends)
    score(q, q_s, k[None], k_s[None], batch, scores, row_k_seqlens)
    if clean:
        fill_tails(scores, row_k_seqlens, starts)
    return scores


def _score_uniform(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    ends: Tensor | None,
    width: int,
    clean: bool,
) -> Tensor:
    """Requests with equal numbers of queries. Each row sees up to its end, or by the causal rule if there are none."""
    from .launch import Batch, Progression, fill_tails, score

    check_interpreter("fp8_paged_mqa_logits", torch.float8_e4m3fn)
    queries = q.shape[0] // max(k_seqlens.shape[0], 1)
    scores, row_k_seqlens = _empty_outputs(q, width)
    batch = Batch(Progression(0, queries), k_seqlens, block_offset, queries, causal=True)
    score(q, q_s, k_cache, k_s_cache, batch if ends is None else batch._replace(row_ends=ends), scores, row_k_seqlens)
    if clean:
        fill_tails(scores, row_k_seqlens)
    return scores


def _empty_outputs(q: Tensor, width: int) -> tuple[Tensor, Tensor]:
    rows = q.shape[0]
    return q.new_empty((rows, width), dtype=torch.float32), q.new_empty((rows,), dtype=torch.int32)


_score_op = torch.library.custom_op(f"{OP_NAMESPACE}::score", _score, mutates_args=())
_score_flat_op = torch.library.custom_op(f"{OP_NAMESPACE}::score_flat", _score_flat, mutates_args=())
_score_flat_op.register_fake(lambda q, _q_s, k, *_: _empty_outputs(q, k.shape[0])[0])
_score_uniform_op = torch.library.custom_op(f"{OP_NAMESPACE}::score_uniform", _score_uniform, mutates_args=())
_score_uniform_op.register_fake(lambda q, *others: _empty_outputs(q, others[-2])[0])
refuse_backward(_score_op, "fp8_index", "gradient")
refuse_backward(_score_flat_op, "fp8_mqa_logits", "gradient")
refuse_backward(_score_uniform_op, "fp8_paged_mqa_logits", "gradient")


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
