"""The operators of sparse attention's two passes, and of its target for the indexer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused


class Options(NamedTuple):
    scale: float
    value_size: int
    return_lse: bool = False
    backend: Backend = None
    with_grad_kv: bool = False
    """For the backward pass."""


class TargetOptions(NamedTuple):
    scale: float
    backend: Backend = None


def _empty_results(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], others[-1].value_size)), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_gradients(q: Tensor, kv: Tensor, sinks: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    """One that is not computed has no elements."""
    tensors = q, kv if others[-1].with_grad_kv else None, sinks
    return tuple([q.new_empty(0) if x is None else x.new_empty(x.shape) for x in tensors])


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, *outputs)


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> Tensors:
    options = ctx.options._replace(with_grad_kv=ctx.needs_input_grad[1])
    gradients = BACKWARD((*ctx.saved_tensors, grad_out, grad_lse), options)
    return [x if wanted else None for x, wanted in zip(gradients, ctx.needs_input_grad, strict=False)]


_TENSORS = "Tensor q, Tensor kv, Tensor? sinks, Tensor indices"

FORWARD = Operator(
    f"sparse_attention({_TENSORS}, float scale, SymInt value_size) -> (Tensor, Tensor)",
    function="sparse_attention",
    options=Options,
    not_in_schema=["return_lse", "with_grad_kv"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
BACKWARD = Operator(
    f"sparse_attention_backward({_TENSORS}, Tensor out, Tensor lse, Tensor grad_out, Tensor grad_lse, float scale,"
    " SymInt value_size, bool with_grad_kv) -> (Tensor, Tensor, Tensor)",
    function="sparse_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=_empty_gradients,
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
)
TARGET = Operator(
    "attention_target(Tensor q, Tensor kv, Tensor indices, Tensor lse, float scale) -> Tensor",
    function="attention_target",
    options=TargetOptions,
    outputs=lambda q, _, indices, *__: (q.new_empty(indices.shape, dtype=torch.float32),),
    launcher=f"{__package__}.launch:target",
)
