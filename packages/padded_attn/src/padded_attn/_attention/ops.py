"""Connects the launchers to autograd and `torch.compile`. Triton is imported at the first launch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced, needs_grad
from .._common.interpreter import check_interpreter
from .._common.launch_cache import remember
from .._common.transforms import refuse_backward, register_backward


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    causal: bool,
    scale: float,
    key: Hashable | None,
) -> tuple[Tensor, Tensor]:
    """`key` is the call's `shortcut_key`."""
    arguments = (q, k, v, key_mask, query_mask, causal, scale)
    if is_traced(*arguments):
        return _forward_op(*arguments)
    if needs_grad(q, k, v):
        return _Attend.apply(*arguments)
    from . import launch

    check_interpreter("padded_attention", q.dtype)
    out, lse = _empty_results(q, k, v)
    repeat = launch.forward(q, k, v, key_mask, query_mask, causal, float(scale), out, lse)
    if key is not None and repeat is not None:
        remember(key, partial(_shortcut, repeat, tuple(out.shape), tuple(lse.shape)))
    return out, lse


def _shortcut(
    repeat: Callable[..., None],
    out_shape: tuple[int, ...],
    lse_shape: tuple[int, ...],
    q: Tensor,
    *others: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(out_shape), q.new_empty(lse_shape, dtype=torch.float32)
    repeat(q, *others, out, lse)
    return out, lse


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _size = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3])), q.new_empty((batch, queries, heads), dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    from . import launch

    check_interpreter("padded_attention", q.dtype)
    out, lse = _empty_results(q, k, v)
    launch.forward(q, k, v, key_mask, query_mask, causal, float(scale), out, lse)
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
    from . import launch_backward

    gradients = _empty_gradients(q, k, v)
    launch_backward.backward(
        q, k, v, key_mask, query_mask, causal, float(scale), out, lse, grad_out, grad_lse, *gradients
    )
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
    gradients: Any = _gradients_op if is_traced(grad_out, grad_lse, *saved) or torch.is_grad_enabled() else _gradients
    return *gradients(*saved, grad_out, grad_lse, ctx.causal, ctx.scale), None, None, None, None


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
register_backward(_forward_op, "padded_attention", _backward, _save)
_gradients_op = torch.library.custom_op(f"{OP_NAMESPACE}::gradients", _gradients, mutates_args=())
_gradients_op.register_fake(_empty_gradients)
refuse_backward(_gradients_op, "padded_attention", "second derivative")
