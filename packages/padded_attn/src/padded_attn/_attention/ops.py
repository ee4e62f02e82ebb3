"""The operators of both passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused


class Options(NamedTuple):
    causal: bool
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    return_lse: bool = True
    backend: Backend = None


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=torch.float32)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, *outputs)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(saved[-2])
    return BACKWARD((*saved, grad_out, grad_lse, ctx.workspace), ctx.options)


FORWARD = Operator(
    "forward(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? query_mask, bool causal, float scale)"
    " -> (Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
BACKWARD = Operator(
    "gradients(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? query_mask, Tensor out, Tensor lse,"
    " Tensor grad_out, Tensor? grad_lse, bool causal, float scale) -> (Tensor, Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=lambda q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)),
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    takes_workspace=True,
)
