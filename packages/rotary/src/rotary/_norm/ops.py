"""The operators of the fused norm and rotation."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend, is_traced
from .._common.launch_cache import Call, Tensors, find_call, prepare_call
from .._common.operators import Backward, Operator, Refused
from .._rotate.checks import check_constant_tables
from .._rotate.layout import batch_axes_merge


class Options(NamedTuple):
    interleaved: bool
    eps: float
    backend: Backend = None


def prepare(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    if tensors[1] is None and is_traced(*tensors):
        return partial(_through_operator_without_keys, options)
    return FORWARD.prepare(key, tensors, options)


def _through_operator_without_keys(options: Options, *tensors: Any) -> tuple[Any, ...]:
    q, _, weight, _, cos, sin = tensors
    return FORWARD((q, q[..., :0, :].detach(), weight, weight.detach(), cos, sin), options)[0], None


def _empty_like(x: Tensor | None) -> Any:
    """One launch writes all of it, so its batch axes must merge."""
    like = None if x is None else torch.empty_like(x)
    return like if like is None or like.ndim <= 4 or batch_axes_merge(like) else like.new_empty(like.shape)


def _empty_gradients(x: Tensor | None, weight: Tensor | None, *_: object) -> tuple[Any, ...]:
    return _empty_like(x), None if weight is None else weight.new_empty(weight.shape)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    # Each output depends on its own input and weight, and on the tables.
    q, k, q_weight, k_weight, cos, sin = ctx.needs_input_grad[:6]
    if not (cos or sin or ((q or q_weight) and (k or k_weight or outputs[1] is None))):
        ctx.mark_non_differentiable(outputs[1] if q or q_weight else outputs[0])
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_q_out: Tensor, grad_k_out: Tensor | None) -> tuple[Any, ...]:
    check_constant_tables(any(ctx.needs_input_grad[4:6]))
    tensors, options = (*ctx.saved_tensors, grad_q_out, grad_k_out), ctx.options
    key, call = find_call(_differentiate, tensors, options)
    return (call or _prepare_backward(key, tensors, options))(*tensors)


def _prepare_backward(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    # Under `create_graph`, the operator makes a second derivative fail instead of going missing.
    if is_traced(*tensors) or torch.is_grad_enabled():
        return partial(_backward_through_operator, options)
    q, k, q_weight, k_weight = tensors[:4]
    outputs = _inputs_first(_empty_gradients(q, q_weight), _empty_gradients(k, k_weight))
    return prepare_call(key, f"{__package__}.launch:backward", tensors, outputs, options)


def _backward_through_operator(options: Options, *tensors: Any) -> tuple[Any, ...]:
    q, k, q_weight, k_weight, cos, sin, grad_q_out, grad_k_out = tensors
    of_q = GRADIENTS((q, q_weight, cos, sin, grad_q_out), options)
    return _inputs_first(of_q, (None, None) if k is None else GRADIENTS((k, k_weight, cos, sin, grad_k_out), options))


def _inputs_first(of_q: Tensors, of_k: Tensors) -> tuple[Any, ...]:
    (grad_q, grad_q_weight), (grad_k, grad_k_weight) = of_q, of_k
    return grad_q, grad_k, grad_q_weight, grad_k_weight


FORWARD = Operator(
    "norm_and_rotate(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, "
    "bool interleaved, float eps) -> (Tensor, Tensor)",
    function="rms_norm_rotary",
    options=Options,
    outputs=lambda q, k, *_: (_empty_like(q), _empty_like(k)),
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
GRADIENTS = Operator(
    "norm_gradients(Tensor x, Tensor weight, Tensor cos, Tensor sin, Tensor grad_out, bool interleaved, float eps) "
    "-> (Tensor, Tensor)",
    function="rms_norm_rotary",
    options=Options,
    outputs=_empty_gradients,
    launcher=f"{__package__}.launch:norm_backward",
    gradient=Refused("second derivative"),
)
