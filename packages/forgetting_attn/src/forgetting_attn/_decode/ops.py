"""The operators of decoding."""

from typing import Any, NamedTuple

import torch

from .._common.dispatch import Backend
from .._common.operators import Operator


class Options(NamedTuple):
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    window_size: int | None
    backend: Backend = None


class ForgettingOptions(NamedTuple):
    logit_bound: float
    key_heads: int
    prune_tol: float
    backend: Backend = None


DECODE = Operator(
    "decode(Tensor q, Tensor k, Tensor v, Tensor g, Tensor cache_seqlens, Tensor? seq_start, float scale,"
    " SymInt? window_size, Tensor? block_table=None, Tensor? cu_seqlens_q=None) -> Tensor",
    function="forgetting_attn_decode",
    options=Options,
    outputs=lambda q, k, v, *_: (q.new_empty((*q.shape[:-1], v.shape[3])),),
    launcher=f"{__package__}.launch:decode",
)
COUNT_FORGOTTEN = Operator(
    "count_forgotten(Tensor g_cache, Tensor cache_seqlens, Tensor? seq_start, Tensor? block_table, float logit_bound,"
    " SymInt key_heads, float prune_tol) -> Tensor",
    function="count_forgotten",
    options=ForgettingOptions,
    outputs=lambda g, lengths, *others: (g.new_empty((lengths.shape[0], others[-1].key_heads), dtype=torch.int32),),
    launcher=f"{__package__}.launch:count_forgotten",
)
