"""The operators of both passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused
from .._common.sizes import round_up
from .inputs import Inputs

PADDING = 128
"""Scratch tensors have whole multiples of this many queries and keys, which every tile divides."""


class Options(NamedTuple):
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    backend: Backend = None
    with_grad_bias: bool = False
    """For the backward pass."""


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output, and each query's largest logit and the base-2 logarithm of its sum of weights."""
    statistics = q.new_empty((*q.shape[:-2], 2, round_up(q.shape[-2], PADDING)), dtype=torch.float32)
    return torch.empty_like(q), statistics


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, pair_bias: Any, *others: Any) -> tuple[Tensor, ...]:
    """That of the bias has no elements unless it is computed."""
    grad_bias = torch.empty_like(pair_bias) if others[-1].with_grad_bias else q.new_empty(0)
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), grad_bias


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, *outputs)


def _differentiate(ctx: Any, grad_out: Tensor) -> Tensors:
    of_bias = ctx.needs_input_grad[Inputs._fields.index("pair_bias")]
    *of_tokens, grad_bias = BACKWARD((*ctx.saved_tensors, grad_out), ctx.options._replace(with_grad_bias=of_bias))
    return *of_tokens, grad_bias if of_bias else None


_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? pair_bias, Tensor? mask_bias, Tensor? mask"

FORWARD = Operator(
    f"pair_bias_attention({_TENSORS}, float scale) -> (Tensor, Tensor)",
    function="pair_bias_attention",
    options=Options,
    not_in_schema=["with_grad_bias"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=1),
    constants=("mask_bias", "mask"),
)
BACKWARD = Operator(
    f"pair_bias_attention_backward({_TENSORS}, Tensor out, Tensor statistics, Tensor grad_out, float scale,"
    " bool with_grad_bias) -> (Tensor, Tensor, Tensor, Tensor)",
    function="pair_bias_attention",
    options=Options,
    outputs=_empty_gradients,
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    constants=("mask_bias", "mask"),
)
