"""The selections' operators."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend, is_traced
from .._common.launch_cache import Call, Tensors, prepare_call
from .._common.operators import Operator
from .._common.overlap import may_overlap


class Options(NamedTuple):
    k: int
    backend: Backend = None


class ScoreAndSelectOptions(NamedTuple):
    k: int
    max_q_seqlen: int | None
    width: int | None
    """`max_k_seqlen`. An operator is never given `None`."""
    causal: bool
    compress_ratio: int
    workspace_bytes: int
    skip_short_rows: bool
    as_slots: bool = False
    backend: Backend = None


def _columns(rows: Tensor, *others: Any) -> tuple[Tensor]:
    return (rows.new_empty((rows.shape[0], others[-1].k), dtype=torch.int32),)


TOPK = Operator(
    "topk(Tensor scores, SymInt k, Tensor? lengths) -> Tensor",
    function="topk",
    options=Options,
    outputs=_columns,
    launcher=f"{__package__}.launch:forward",
)
SCORE_AND_SELECT = Operator(
    "score_and_select(Tensor q, SymInt k, Tensor q_s, Tensor k_cache, Tensor k_s_cache, Tensor cu_seqlen_q, "
    "Tensor k_seqlens, Tensor block_offset, SymInt? max_q_seqlen, SymInt width, bool causal, Tensor? raw_k_seqlens, "
    "SymInt compress_ratio, SymInt workspace_bytes, bool skip_short_rows, bool as_slots=False, "
    "Tensor? schedule=None) -> Tensor",
    function="fp8_index_topk",
    options=ScoreAndSelectOptions,
    outputs=_columns,
    launcher=f"{__package__}.launch:score_and_select",
)


def prepare_topk_into(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    """`TOPK.prepare`, for tensors that end with the caller's `out`."""
    scores, lengths, out = tensors
    if is_traced(*tensors) or may_overlap(out, scores) or (lengths is not None and may_overlap(out, lengths)):
        return lambda scores, lengths, out: (out.copy_(TOPK((scores, lengths), options)[0]),)
    return prepare_call(key, f"{__package__}.launch:forward_into", tensors, (), options)
