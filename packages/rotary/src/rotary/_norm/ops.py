"""The operators of the fused norm and rotation."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend, is_traced, needs_grad
from .._common.launch_cache import Call, Tensors, find_call, remember
from .._common.operators import Backward, Operator, Refused
from .._rotate.checks import check_constant_tables
from .._rotate.layout import batch_axes_merge


class Options(NamedTuple):
    interleaved: bool
    eps: float
    backend: Backend = None
    per_pair: bool | None = None
    """As in `Form`. `None` follows `interleaved`, as the public function's tables do."""

    @property
    def tables_per_pair(self) -> bool:
        return self.interleaved if self.per_pair is None else self.per_pair


def norm_and_rotate(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    """Takes (q, k, q_weight, k_weight, cos, sin) that need no checks."""
    key, call = find_call(norm_and_rotate, tensors, options)
    return (call or prepare(key, tensors, options))(*tensors)


def prepare(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    # The operator needs keys. Checkpointing needs the same tensors to be saved with it and without.
    if tensors[1] is None and (is_traced(*tensors) or needs_grad(*tensors)):
        return remember(key, partial(_with_empty_keys, options))
    return FORWARD.prepare(key, tensors, options)


def _with_empty_keys(options: Options, *tensors: Any) -> tuple[Any, ...]:
    q, _, weight, _, cos, sin = tensors
    return FORWARD((q, q[..., :0, :].detach(), weight, weight.detach(), cos, sin), options)[0], None


def _empty_like(x: Tensor | None) -> Any:
    """One launch writes all of it, so its batch axes must merge."""
    like = None if x is None else torch.empty_like(x)
    return like if like is None or like.ndim <= 4 or batch_axes_merge(like) else like.new_empty(like.shape)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    # Each output depends on its own input and weight, and on the tables.
    q, k, q_weight, k_weight, cos, sin = ctx.needs_input_grad[:6]
    if not (cos or sin or ((q or q_weight) and (k or k_weight))):
        ctx.mark_non_differentiable(outputs[1] if q or q_weight else outputs[0])
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_q_out: Tensor, grad_k_out: Tensor) -> tuple[Tensor, ...]:
    check_constant_tables(any(ctx.needs_input_grad[4:6]))
    q, k, q_weight, k_weight, cos, sin = ctx.saved_tensors
    grad_q, grad_q_weight = GRADIENTS((q, q_weight, cos, sin, grad_q_out), ctx.options)
    grad_k, grad_k_weight = GRADIENTS((k, k_weight, cos, sin, grad_k_out), ctx.options)
    return grad_q, grad_k, grad_q_weight, grad_k_weight


FORWARD = Operator(
    "norm_and_rotate(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, "
    "bool interleaved, float eps, bool? per_pair=None) -> (Tensor, Tensor)",
    function="rms_norm_rotary",
    options=Options,
    outputs=lambda q, k, *_: (_empty_like(q), _empty_like(k)),
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
GRADIENTS = Operator(
    "norm_gradients(Tensor x, Tensor weight, Tensor cos, Tensor sin, Tensor grad_out, "
    "bool interleaved, float eps, bool? per_pair=None) -> (Tensor, Tensor)",
    function="rms_norm_rotary",
    options=Options,
    outputs=lambda x, weight, *_: (_empty_like(x), weight.new_empty(weight.shape)),
    launcher=f"{__package__}.launch:norm_backward",
    gradient=Refused("second derivative"),
)
