"""Connects the launchers to autograd and `torch.compile`. Triton is imported at the first launch."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced, needs_grad
from .._common.interpreter import check_interpreter
from .._common.launch_cache import remember
from .._common.overlap import is_same_view, may_overlap
from .._common.transforms import refuse_backward, register_backward


def softmax(
    input: Tensor, mask: Tensor | None, biases: list[Tensor], scale: float, out: Tensor | None, key: Hashable | None
) -> Tensor:
    """The mask and the biases are views with the input's rank. `key` is the call's `shortcut_key`."""
    first_bias, second_bias = (*biases, None, None)[:2]
    if is_traced(input, mask, *biases, out):
        # A floating-point mask may carry a tangent, which has no effect.
        result = _forward_op(input, None if mask is None else mask.detach(), first_bias, second_bias, scale)
    elif needs_grad(input, first_bias, second_bias, out):
        result = _Softmax.apply(input, mask, first_bias, second_bias, scale)
    elif out is None or not _can_write_directly(out, input, mask, *biases):
        from . import launch

        check_interpreter("fused_softmax", input.dtype)
        result = _empty_output(input)
        repeat = launch.forward(input, mask, first_bias, second_bias, scale, result)
        if key is not None and repeat is not None:
            remember(key, partial(_shortcut, repeat))
    else:
        from . import launch

        check_interpreter("fused_softmax", input.dtype)
        launch.forward(input, mask, first_bias, second_bias, scale, out)
        # An earlier operation may have saved it for its backward pass.
        torch.autograd.graph.increment_version(out)
        return out
    return result if out is None else out.copy_(result)


def _shortcut(repeat: Callable[..., None], input: Tensor, *others: Tensor | None) -> Tensor:
    output = _empty_output(input)
    repeat(input, output, *others)
    return output


def _can_write_directly(out: Tensor, input: Tensor, *others: Tensor | None) -> bool:
    """Programs run in any order, so the output may share memory only with the very elements that it replaces."""
    read = others if is_same_view(out, input) else (input, *others)
    return not any(tensor is not None and may_overlap(out, tensor) for tensor in read)


def _forward(
    input: Tensor, mask: Tensor | None, first_bias: Tensor | None, second_bias: Tensor | None, scale: float
) -> Tensor:
    from . import launch

    check_interpreter("fused_softmax", input.dtype)
    output = _empty_output(input)
    launch.forward(input, mask, first_bias, second_bias, scale, output)
    return output


def _empty_output(input: Tensor, *_: object) -> Tensor:
    return torch.empty_like(input, memory_format=torch.contiguous_format)


def _gradients(
    grad_output: Tensor,
    output: Tensor,
    mask: Tensor | None,
    scale: float,
    for_input: bool,
    first_shape: Sequence[int] | None,
    first_dtype: torch.dtype | None,
    second_shape: Sequence[int] | None,
    second_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The input's gradient if `for_input`, then that of each bias whose shape and dtype are given."""
    from . import launch

    check_interpreter("fused_softmax", first_dtype, second_dtype)
    biases = _given((first_shape, first_dtype), (second_shape, second_dtype))
    return launch.backward(grad_output, output, mask, scale, for_input, biases)


def _empty_gradients(
    grad_output: Tensor, output: Tensor, mask: Tensor | None, scale: float, for_input: bool, *biases: Any
) -> list[Tensor]:
    grad_biases = [output.new_empty(shape, dtype=dtype) for shape, dtype in _given(biases[:2], biases[2:])]
    return [_empty_output(output), *grad_biases] if for_input else grad_biases


def _given(*biases: tuple[Any, ...]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(shape), dtype) for shape, dtype in biases if shape is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, *biases, ctx.scale = inputs
    # A bias's values play no part in any gradient, so its memory is not kept.
    ctx.biases = [None if bias is None else (bias.shape, bias.dtype) for bias in biases]
    ctx.save_for_backward(output, mask)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    output, mask = ctx.saved_tensors
    for_input, _, *for_biases = ctx.needs_input_grad[:4]
    first, second = (bias if needed else (None, None) for bias, needed in zip(ctx.biases, for_biases, strict=True))
    # Under `create_graph`, the operator makes a second derivative fail instead of going missing.
    compute = _backward_op if is_traced(grad_output, output, mask) or needs_grad(grad_output, output) else _gradients
    gradients = iter(compute(grad_output, output, mask, ctx.scale, for_input, *first, *second))
    return tuple(next(gradients) if needed else None for needed in (for_input, False, *for_biases, False))


def _refuse_batched_gradients(*_: object) -> NoReturn:
    """These use an older vmap than `torch.vmap`, which cannot run an operator that returns a list."""
    raise NotImplementedError(
        "the kernels of fused_softmax do not support is_grads_batched=True or vectorize=True; "
        "use torch.func.jacrev, or pass backend='reference'"
    )


class _Softmax(torch.autograd.Function):
    """The eager path, which costs the host far less than the operator does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_forward_op = torch.library.custom_op(f"{OP_NAMESPACE}::softmax", _forward, mutates_args=())
_forward_op.register_fake(_empty_output)
register_backward(_forward_op, "fused_softmax", _backward, _save)

_backward_op = torch.library.custom_op(f"{OP_NAMESPACE}::softmax_backward", _gradients, mutates_args=())
_backward_op.register_fake(_empty_gradients)
refuse_backward(_backward_op, "fused_softmax", "second derivative")
torch.library.impl(_backward_op._qualname, "Batched", _refuse_batched_gradients, lib=_backward_op._lib)
