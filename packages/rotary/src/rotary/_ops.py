"""Connects the launcher to autograd and `torch.compile`. Triton is imported at the first launch."""

from typing import Any

import torch
from torch import Tensor

from ._dispatch import OP_NAMESPACE, is_traced, needs_grad
from ._overlap import is_same_view, may_overlap


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor | None]:
    keys = q[..., :0, :] if k is None else k
    given = [output for output in (q_embed, k_embed) if output is not None]
    if is_traced(q) or needs_grad(q, k, *given) or not _can_write_directly(q, keys, cos, sin, q_embed, k_embed):
        q_out, k_out = _rotate(q, keys, cos, sin, interleaved, False)
        if q_embed is not None:
            q_out = q_embed.copy_(q_out)
        if k_embed is not None:
            k_out = k_embed.copy_(k_out)
    else:
        from . import _launch

        q_out = torch.empty_like(q) if q_embed is None else q_embed
        k_out = torch.empty_like(keys) if k_embed is None else k_embed
        _launch.rotate(q, keys, cos, sin, q_out, k_out, interleaved, False)
        # An earlier operation may have saved one of them for its backward pass.
        torch.autograd.graph.increment_version(given)
    return q_out, None if k is None else k_out


def _can_write_directly(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_embed: Tensor | None, k_embed: Tensor | None
) -> bool:
    """Programs run in any order, so an output may share memory only with the very elements that it replaces."""
    for output, own, other in ((q_embed, q, k), (k_embed, k, q)):
        if output is not None:
            read = (other, cos, sin) if is_same_view(output, own) else (own, other, cos, sin)
            if any(may_overlap(output, tensor) for tensor in read):
                return False
    return True


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, adjoint: bool) -> tuple[Tensor, Tensor]:
    if is_traced(q):
        return _rotate_op(q, k, cos, sin, interleaved, adjoint)
    if needs_grad(q, k):
        return _Rotate.apply(q, k, cos, sin, interleaved, adjoint)
    return _forward(q, k, cos, sin, interleaved, adjoint)


def _forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, adjoint: bool) -> tuple[Tensor, Tensor]:
    from . import _launch

    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    _launch.rotate(q, k, cos, sin, q_out, k_out, interleaved, adjoint)
    return q_out, k_out


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _, _, cos, sin, ctx.interleaved, ctx.adjoint = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return *_rotate(grad_q, grad_k, cos, sin, ctx.interleaved, not ctx.adjoint), None, None, None, None


class _Rotate(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs, None)
        return _forward(*inputs)

    backward = staticmethod(_backward)


_rotate_op = torch.library.custom_op(f"{OP_NAMESPACE}::rotate", _forward, mutates_args=())
_rotate_op.register_fake(lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)))
_rotate_op.register_autograd(_backward, setup_context=_save)
