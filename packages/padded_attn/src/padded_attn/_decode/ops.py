"""The operator of decoding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.operators import Operator


class Options(NamedTuple):
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    left: int | None
    softcap: float | None
    right: int | None = None
    """It is checked, but no query sees beyond itself anyway."""
    return_lse: bool = True
    backend: Backend = None


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[3])), q.new_empty(q.shape[:-1], dtype=torch.float32)


DECODE = Operator(
    "decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens, Tensor? seq_start, Tensor? block_table,"
    " Tensor? cu_seqlens_q, Tensor? sinks, float scale, SymInt? left, float? softcap) -> (Tensor, Tensor)",
    function="paged_attention",
    options=Options,
    not_in_schema=["right", "return_lse"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:decode",
)
