"""Connects the launchers to autograd and `torch.compile`. Triton is imported at the first launch."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ._dispatch import OP_NAMESPACE, is_traced, needs_grad


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    causal: bool,
    scale: float,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    arguments = (q, k, v, key_mask, query_mask, causal, scale)
    if is_traced(q):
        out, lse = _forward_op(*arguments)
    elif needs_grad(q, k, v):
        out, lse = _Attend.apply(*arguments)
    else:
        out, lse = _forward(*arguments)
    return (out, lse) if return_lse else out


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _size = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3])), q.new_empty((batch, queries, heads), dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    from . import _launch

    out, lse = _empty_results(q, k, v)
    _launch.forward(q, k, v, key_mask, query_mask, causal, float(scale), out, lse)
    return out, lse


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from . import _launch

    gradients = _empty_gradients(q, k, v)
    _launch.backward(q, k, v, key_mask, query_mask, causal, float(scale), out, lse, grad_out, grad_lse, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(saved[-2])
    # Under `create_graph`, the operator makes a second derivative fail instead of going missing.
    gradients: Any = _gradients_op if is_traced(grad_out) or torch.is_grad_enabled() else _gradients
    return *gradients(*saved, grad_out, grad_lse, ctx.causal, ctx.scale), None, None, None, None


def _refuse_second_derivative(ctx: Any, *_: object) -> NoReturn:
    raise NotImplementedError("the padded_attn kernels have no second derivative; pass backend='reference'")


class _Attend(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_forward_op = torch.library.custom_op(f"{OP_NAMESPACE}::forward", _forward, mutates_args=())
_forward_op.register_fake(_empty_results)
_forward_op.register_autograd(_backward, setup_context=_save)
_gradients_op = torch.library.custom_op(f"{OP_NAMESPACE}::gradients", _gradients, mutates_args=())
_gradients_op.register_fake(_empty_gradients)
_gradients_op.register_autograd(_refuse_second_derivative)
