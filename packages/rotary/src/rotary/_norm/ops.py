"""Connects the fused norm and rotation to autograd and `torch.compile`. Triton is imported at the first launch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced, needs_grad
from .._common.interpreter import check_interpreter
from .._common.launch_cache import remember
from .._common.transforms import refuse_backward, register_backward
from .._rotate import checks
from .._rotate.form import Form


def norm_and_rotate(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    eps: float,
    key: Hashable | None,
) -> tuple[Tensor, Tensor | None]:
    """`key` is the call's `shortcut_key`."""
    if q.ndim > 4:
        if cos.shape[0] > 1:
            cos, sin = (table.expand(*q.shape[:-2], -1).flatten(0, -3) for table in (cos, sin))
        keys = None if k is None else k.flatten(0, -4)
        q_out, k_out = norm_and_rotate(q.flatten(0, -4), keys, q_weight, k_weight, cos, sin, interleaved, eps, None)
        return q_out.view(q.shape), None if k is None or k_out is None else k_out.view(k.shape)
    keys = q[..., :0, :].detach() if k is None else k
    arguments = (q, keys, q_weight, q_weight.detach() if k_weight is None else k_weight, cos, sin, interleaved, eps)
    if is_traced(*arguments):
        q_out, k_out = _forward_op(*arguments)
    elif needs_grad(q, k, q_weight, k_weight):
        q_out, k_out = _NormAndRotate.apply(*arguments)
    else:
        q_out, k_out, repeat = _launch_forward(*arguments)
        if key is not None and repeat is not None:
            remember(key, partial(_shortcut, repeat))
    return q_out, None if k is None else k_out


def _shortcut(
    repeat: Callable[..., None],
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor | None]:
    q_out = torch.empty_like(q)
    if k is None:
        repeat(q, q, q_out, q_out, cos, sin, None, q_weight, q_weight)
        return q_out, None
    k_out = torch.empty_like(k)
    repeat(q, k, q_out, k_out, cos, sin, None, q_weight, k_weight)
    return q_out, k_out


def _launch_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, eps: float
) -> tuple[Tensor, Tensor, Callable[..., None] | None]:
    from .._rotate import launch

    check_interpreter("rms_norm_rotary", q.dtype, has_loops=False)
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    form = Form(interleaved, per_pair=interleaved, round_once=True)
    return q_out, k_out, launch.rotate(q, k, q_out, k_out, cos, sin, None, form, weights=(q_weight, k_weight), eps=eps)


def _forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, eps: float
) -> tuple[Tensor, Tensor]:
    return _launch_forward(q, k, q_weight, k_weight, cos, sin, interleaved, eps)[:2]


def _gradients(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, grad_out: Tensor, interleaved: bool, eps: float
) -> tuple[Tensor, Tensor]:
    from .._rotate import launch

    check_interpreter("rms_norm_rotary")
    grad_x = torch.empty_like(x)
    return grad_x, launch.norm_backward(x, weight, cos, sin, grad_out, grad_x, interleaved, eps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.interleaved, ctx.eps = inputs
    wanted = ctx.needs_input_grad
    # Each output depends on its own input and weight, and on the tables.
    ctx.mark_non_differentiable(*(out for index, out in enumerate(output) if not any(wanted[index:4:2] + wanted[4:6])))
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad_q_out: Tensor, grad_k_out: Tensor) -> tuple[Tensor | None, ...]:
    checks.check_constant_tables(any(ctx.needs_input_grad[4:6]))
    q, k, q_weight, k_weight, cos, sin = saved = ctx.saved_tensors
    # Under `create_graph`, the operator makes a second derivative fail instead of going missing.
    gradients: Any = (
        _gradients_op if is_traced(grad_q_out, grad_k_out, *saved) or torch.is_grad_enabled() else _gradients
    )
    grad_q, grad_q_weight = gradients(q, q_weight, cos, sin, grad_q_out, ctx.interleaved, ctx.eps)
    grad_k, grad_k_weight = gradients(k, k_weight, cos, sin, grad_k_out, ctx.interleaved, ctx.eps)
    return grad_q, grad_k, grad_q_weight, grad_k_weight, None, None, None, None


class _NormAndRotate(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_forward_op = torch.library.custom_op(f"{OP_NAMESPACE}::norm_and_rotate", _forward, mutates_args=())
_forward_op.register_fake(lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)))
register_backward(_forward_op, "rms_norm_rotary", _backward, _save)
_gradients_op = torch.library.custom_op(f"{OP_NAMESPACE}::norm_gradients", _gradients, mutates_args=())
_gradients_op.register_fake(lambda x, weight, *_: (torch.empty_like(x), weight.new_empty(weight.shape)))
refuse_backward(_gradients_op, "rms_norm_rotary", "second derivative")
