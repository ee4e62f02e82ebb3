"""The operators of both passes. A plain call has a pair of its own, whose fewer arguments cost the host less."""

from typing import Any

import torch
from torch import Tensor

from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused
from .inputs import Inputs, Options, tokens_first

_SINKS, _BIAS = Inputs._fields.index("sinks"), Inputs._fields.index("bias")


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = tokens_first(others[-1], q)[0].shape[:-1]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Tokens come first in memory either way, as they do in the projections that made the inputs."""
    return tuple(tokens_first(others[-1], *[x.new_empty(x.shape) for x in tokens_first(others[-1], q, k, v)]))


def _empty_gradients_with_options(*arguments: Any) -> tuple[Tensor, ...]:
    """Also those of the sinks and the bias, which have no elements unless they are computed."""
    q, sinks, bias = arguments[0], arguments[_SINKS], arguments[_BIAS] if arguments[-1].with_grad_bias else None
    return *_empty_gradients(*arguments), *[
        q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (sinks, bias)
    ]


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, *outputs)
    ctx.set_materialize_grads(False)


def _backward_tensors(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Tensors:
    saved = ctx.saved_tensors
    return *saved, torch.zeros_like(saved[-2]) if grad_out is None else grad_out, grad_lse, ctx.workspace


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
    return BACKWARD(_backward_tensors(ctx, grad_out, grad_lse), ctx.options)


def _differentiate_with_options(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Tensors:
    of_sinks, of_bias = ctx.needs_input_grad[_SINKS], ctx.needs_input_grad[_BIAS]
    *of_tokens, grad_sinks, grad_bias = BACKWARD_WITH_OPTIONS(
        _backward_tensors(ctx, grad_out, grad_lse), ctx.options._replace(with_grad_bias=of_bias)
    )
    return *of_tokens, None, None, grad_sinks if of_sinks else None, grad_bias if of_bias else None


_PLAIN_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? query_mask"
_TENSORS = (
    f"{_PLAIN_TENSORS}, Tensor? sinks, Tensor? bias, Tensor? segment_ids, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,"
    " Tensor? noise"
)
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
_PLAIN_OPTIONS = "bool causal, float scale, bool heads_first=False"
_OPTIONS = f"{_PLAIN_OPTIONS}, SymInt? left=None, SymInt? right=None, float? softcap=None, float dropout_p=0.0"
_NOT_PLAIN = ["return_lse", "left", "right", "softcap", "dropout_p", "with_grad_bias"]

FORWARD = Operator(
    f"forward({_PLAIN_TENSORS}, {_PLAIN_OPTIONS}) -> (Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=_NOT_PLAIN,
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
)
BACKWARD = Operator(
    f"gradients({_PLAIN_TENSORS}, {_RESULTS}, {_PLAIN_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=_NOT_PLAIN,
    outputs=_empty_gradients,
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    takes_workspace=True,
)
FORWARD_WITH_OPTIONS = Operator(
    f"forward_with_options({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse", "with_grad_bias"],
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate_with_options, results=2),
)
BACKWARD_WITH_OPTIONS = Operator(
    f"gradients_with_options({_TENSORS}, {_RESULTS}, {_OPTIONS}, bool with_grad_bias=False)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    function="padded_attention",
    options=Options,
    not_in_schema=["return_lse"],
    outputs=_empty_gradients_with_options,
    launcher=f"{__package__}.launch:backward_with_options",
    gradient=Refused("second derivative"),
    takes_workspace=True,
)
