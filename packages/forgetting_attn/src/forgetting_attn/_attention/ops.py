"""Connects the launchers to autograd and `torch.compile`. Triton is imported at the first launch."""

from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced, needs_grad
from .._common.interpreter import check_interpreter
from .._common.transforms import refuse_backward, register_backward
from . import workspace


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
    prune_tol: float,
) -> Tensor:
    arguments = (q, k, v, g, cu_seqlens, seq_start, scale, window_size, prune_tol)
    if is_traced(*arguments):
        return _forward_op(*arguments)[0]
    if needs_grad(q, k, v, g):
        return _Attend.apply(*arguments)
    return _forward(*arguments)[0]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
    prune_tol: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from . import launch

    check_interpreter("parallel_forgetting_attn", q.dtype)
    return launch.forward(q, k, v, g, cu_seqlens, seq_start, float(scale), window_size, prune_tol)


def _gradients(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    out: Tensor,
    sums: Tensor,
    plan: Tensor,
    scale: float,
    window_size: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from . import launch_backward

    return launch_backward.backward(grad_out, q, k, v, g, out, sums, plan, float(scale), window_size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, g, _, _, ctx.scale, ctx.window_size, _ = inputs
    if ctx.needs_input_grad[3]:
        check_interpreter("parallel_forgetting_attn", g.dtype)
    ctx.save_for_backward(q, k, v, g, *output)


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    # Under `create_graph`, the operator makes a second derivative fail instead of going missing.
    gradients: Any = _gradients_op if is_traced(grad_out, *saved) or torch.is_grad_enabled() else _gradients
    return *gradients(grad_out, *saved, ctx.scale, ctx.window_size), None, None, None, None, None


class _Attend(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_backward)


_forward_op = torch.library.custom_op(f"{OP_NAMESPACE}::forward", _forward, mutates_args=())
_forward_op.register_fake(lambda q, k, v, g, cu_seqlens, seq_start, *_: workspace.allocate(q, v, cu_seqlens, seq_start))
register_backward(_forward_op, "parallel_forgetting_attn", _backward, _save_for_operator)
_gradients_op = torch.library.custom_op(f"{OP_NAMESPACE}::gradients", _gradients, mutates_args=())
_gradients_op.register_fake(lambda grad_out, q, k, v, g, *_: workspace.allocate_grads(q, k, v, g))
refuse_backward(_gradients_op, "parallel_forgetting_attn", "second derivative")
