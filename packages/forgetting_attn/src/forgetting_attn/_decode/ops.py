"""The decoding operator."""

from typing import Any, NamedTuple

from .._common.dispatch import Backend
from .._common.operators import Operator


class Options(NamedTuple):
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    window_size: int | None
    backend: Backend = None


DECODE = Operator(
    "decode(Tensor q, Tensor k, Tensor v, Tensor g, Tensor cache_seqlens, Tensor? seq_start, float scale,"
    " SymInt? window_size) -> Tensor",
    function="forgetting_attn_decode",
    options=Options,
    outputs=lambda q, k, v, *_: (q.new_empty((*q.shape[:3], v.shape[3])),),
    launcher=f"{__package__}.launch:decode",
)
