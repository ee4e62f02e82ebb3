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
    heads_first: bool = False
    """Whether q, k, v and their gradients are `[B, H, S, D]`. Transposing each would cost the host an autograd node."""


def tokens_first(options: Options, *tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) if options.heads_first else x for x in tensors]


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = tokens_first(others[-1], q)[0].shape[:3]
    return q.new_empty((*rows, v.shape[3])), q.new_empty(rows, dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Tokens come first in memory either way, as they do in the projections that made the inputs."""
    return tuple(tokens_first(others[-1], *[x.new_empty(x.shape) for x in tokens_first(others[-1], q, k, v)]))


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, *outputs)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(saved[-2])
    return BACKWARD((*saved, grad_out, grad_lse, ctx.workspace), ctx.options)


FORWARD = Operator(
    "forward(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? query_mask, bool causal, float scale,"
    " bool heads_first=False) -> (Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
BACKWARD = Operator(
    "gradients(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? query_mask, Tensor out, Tensor lse,"
    " Tensor grad_out, Tensor? grad_lse, bool causal, float scale, bool heads_first=False)"
    " -> (Tensor, Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=_empty_gradients,
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    takes_workspace=True,
)
