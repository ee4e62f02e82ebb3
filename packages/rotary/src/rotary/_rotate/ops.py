"""Connects the rotation to autograd and `torch.compile`. Triton is imported at the first launch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._common.dispatch import OP_NAMESPACE, is_traced, needs_grad
from .._common.interpreter import check_interpreter
from .._common.launch_cache import SHORTCUTS, remember, shortcut_key
from .._common.transforms import register_backward, register_in_place
from . import checks
from .aliasing import Placement, can_write_directly
from .form import Form

_NAME = "the rotary embedding"
"""Several public functions share the rotation, so a refusal names none of them."""


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    form: Form,
    key: Hashable | None,
) -> tuple[Tensor, Tensor | None]:
    """`key` is the call's `shortcut_key`. Its shortcut takes these tensors, or views that start where they do.

    A shortcut returns `None`, having done nothing, if an output may now overlap another tensor.
    """
    keys = q[..., :0, :] if k is None else k
    tensors = (q_embed, k_embed, q, k, cos, sin, positions)
    given = [output for output in (q_embed, k_embed) if output is not None]
    if is_traced(*tensors) or needs_grad(q, k, *given) or not can_write_directly(tensors):
        q_out, k_out = _rotate(q, keys, cos, sin, positions, *form, False)
        if q_embed is not None:
            q_out = q_embed.copy_(q_out)
        if k_embed is not None:
            k_out = k_embed.copy_(k_out)
    else:
        from . import launch

        check_interpreter(_NAME, q.dtype, has_loops=False)
        q_out = torch.empty_like(q) if q_embed is None else q_embed
        k_out = torch.empty_like(keys) if k_embed is None else k_embed
        repeat = launch.rotate(q, keys, q_out, k_out, cos, sin, positions, form)
        # An earlier operation may have saved one of them for its backward pass.
        increment_version(given)
        if key is not None and repeat is not None:
            remember(key, partial(_shortcut, repeat, Placement(tensors) if given else None))
    return q_out, None if k is None else k_out


def rotate_by_position(
    q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor, interleaved: bool, key: Hashable | None
) -> None:
    if is_traced(q, k, cache, positions) and not needs_grad(q, k):
        _in_place_op(q, k, cache, positions, interleaved)
    else:
        rotate(q, k, cache, cache, positions, q, k, Form(interleaved, per_pair=True), key)


def _shortcut(
    repeat: Callable[..., None],
    placement: Placement | None,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
) -> tuple[Tensor, Tensor | None] | None:
    if placement is not None:
        if not placement.is_safe((q_embed, k_embed, q, k, cos, sin, positions)):
            return None
        increment_version([output for output in (q_embed, k_embed) if output is not None])
    q_out = torch.empty_like(q) if q_embed is None else q_embed
    if k is None:
        # No program reads or writes the keys, so any pointer will do.
        repeat(q, q, q_out, q_out, cos, sin, positions, None, None)
        return q_out, None
    k_out = torch.empty_like(k) if k_embed is None else k_embed
    repeat(q, k, q_out, k_out, cos, sin, positions, None, None)
    return q_out, k_out


def _rotate(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    if is_traced(q, k, *others):
        return _rotate_op(q, k, *others)
    if needs_grad(q, k):
        return _Rotate.apply(q, k, *others)
    return _forward(q, k, *others)


def _forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    per_pair: bool,
    round_once: bool,
    adjoint: bool,
) -> tuple[Tensor, Tensor]:
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    key = shortcut_key((q, k, cos, sin, positions), ("launch", interleaved, per_pair, round_once, adjoint))
    if key is not None and (repeat := SHORTCUTS.get(key)):
        repeat(q, k, q_out, k_out, cos, sin, positions, None, None)
        return q_out, k_out
    from . import launch

    check_interpreter(_NAME, q.dtype, has_loops=False)
    form = Form(interleaved, per_pair, round_once)
    repeat = launch.rotate(q, k, q_out, k_out, cos, sin, positions, form, adjoint=adjoint)
    if key is not None and repeat is not None:
        remember(key, repeat)
    return q_out, k_out


def _in_place(q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor, interleaved: bool) -> None:
    from . import launch

    check_interpreter("rotary_embedding", q.dtype, has_loops=False)
    keys, form = q[..., :0, :] if k is None else k, Form(interleaved, per_pair=True)
    if can_write_directly((q, k, q, k, cache, positions)):
        launch.rotate(q, keys, q, keys, cache, cache, positions, form)
        return
    for x, rotated in zip((q, keys), _forward(q, keys, cache, cache, positions, *form, False), strict=True):
        x.copy_(rotated)


def _in_place_with_gradient(q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor, interleaved: bool) -> None:
    """A graph that was exported without gradients holds the in-place operator, and may be trained later."""
    keys, form = q[..., :0, :] if k is None else k, Form(interleaved, per_pair=True)
    q_out, k_out = _rotate_op(q, keys, cache, cache, positions, *form, False)
    q.copy_(q_out)
    if k is not None:
        k.copy_(k_out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, cos, sin, positions, *ctx.form, ctx.adjoint = inputs
    if not any(ctx.needs_input_grad[2:4]):
        ctx.mark_non_differentiable(*(out for index, out in enumerate(output) if not ctx.needs_input_grad[index]))
    ctx.save_for_backward(cos, sin, positions)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    checks.check_constant_tables(any(ctx.needs_input_grad[2:4]))
    return *_rotate(grad_q, grad_k, *ctx.saved_tensors, *ctx.form, not ctx.adjoint), *(None,) * 7


class _Rotate(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_rotate_op = torch.library.custom_op(f"{OP_NAMESPACE}::rotate", _forward, mutates_args=())
_rotate_op.register_fake(lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)))
register_backward(_rotate_op, _NAME, _backward, _save)
_in_place_op = torch.library.custom_op(f"{OP_NAMESPACE}::rotate_in_place", _in_place, mutates_args=("q", "k"))
register_in_place(_in_place_op, "rotary_embedding", _in_place_with_gradient)
