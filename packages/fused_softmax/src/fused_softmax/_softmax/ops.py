"""The options, the operators and their gradients. Triton is imported when the first call is prepared."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._common import internals
from .._common.dispatch import Backend, is_traced, needs_grad
from .._common.launch_cache import Call, Tensors, prepare_call, remember
from .._common.operators import Backward, Operator, Refused
from .._common.overlap import is_same_view, may_overlap


class Options(NamedTuple):
    scale: float
    bias_count: int = 0
    """Only for the key, in which a list that holds `None` or a third bias must not look like one that passed."""
    backend: Backend = None


class BackwardOptions(NamedTuple):
    """A bias has a shape and a dtype here only if it needs a gradient."""

    scale: float
    for_input: bool
    first_shape: tuple[int, ...] | None
    first_dtype: torch.dtype | None
    second_shape: tuple[int, ...] | None
    second_dtype: torch.dtype | None


def prepare(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    """`tensors` are those of `FORWARD`, and then the caller's `out` if there is one."""
    input, mask, first_bias, second_bias = tensors[:4]
    out = tensors[4] if len(tensors) > 4 else None
    if out is None:
        return FORWARD.prepare(key, tensors, options)
    if is_traced(*tensors) or needs_grad(input, first_bias, second_bias, out):
        return remember(key, partial(_compute_and_copy, options))
    # Programs run in any order, so the output may share memory only with the very elements that it replaces.
    read = (None if is_same_view(out, input) else input, mask, first_bias, second_bias)
    if any(x is not None and may_overlap(out, x) for x in read):
        return partial(_compute_and_copy, options)
    return prepare_call(key, f"{__package__}.launch:forward_into", tensors, (), options)


def _compute_and_copy(options: Options, *tensors: Any) -> tuple[()]:
    tensors[4].copy_(FORWARD(tensors[:4], options)[0])
    return ()


def _output(input: Tensor, *_: object) -> tuple[Tensor]:
    return (input.new_empty(input.shape),)


def _gradients(
    _grad_output: Tensor, output: Tensor, _mask: Tensor | None, options: BackwardOptions
) -> tuple[Tensor, ...]:
    """Those that are needed, of the input's and each bias's."""
    layouts = (
        (output.shape if options.for_input else None, output.dtype),
        (options.first_shape, options.first_dtype),
        (options.second_shape, options.second_dtype),
    )
    return tuple([output.new_empty(shape, dtype=dtype) for shape, dtype in layouts if shape is not None])


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    _, mask, first, second = tensors
    for_input, _, for_first, for_second = ctx.needs_input_grad[:4]
    ctx.needed = for_input, False, for_first, for_second
    # A bias's values play no part in any gradient, so its memory is not kept.
    ctx.backward_options = BackwardOptions(
        ctx.options.scale,
        for_input,
        *((first.shape, first.dtype) if for_first else (None, None)),
        *((second.shape, second.dtype) if for_second else (None, None)),
    )
    ctx.save_for_backward(outputs[0], mask)


def _differentiate(ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
    gradients = iter(BACKWARD((grad_output, *ctx.saved_tensors), ctx.backward_options))
    return [next(gradients) if needed else None for needed in ctx.needed]


def _refuse_batched_gradients(*_: object) -> NoReturn:
    """These use an older vmap than `torch.vmap`, which cannot run an operator that returns a list."""
    raise NotImplementedError(
        "the kernels of fused_softmax do not support is_grads_batched=True or vectorize=True; "
        "use torch.func.jacrev, or pass backend='reference'"
    )


FORWARD = Operator(
    "softmax(Tensor input, Tensor? mask, Tensor? first_bias, Tensor? second_bias, float scale) -> Tensor",
    function="fused_softmax",
    options=Options,
    outputs=_output,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=1),
    constants=("mask",),
    not_in_schema=("bias_count",),
)
BACKWARD = Operator(
    "softmax_backward(Tensor grad_output, Tensor output, Tensor? mask, float scale, bool for_input, "
    "SymInt[]? first_shape, ScalarType? first_dtype, SymInt[]? second_shape, ScalarType? second_dtype) -> Tensor[]",
    function="fused_softmax",
    options=BackwardOptions,
    outputs=_gradients,
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    constants=("mask",),
)
internals.register_kernel(BACKWARD.op, "Batched", _refuse_batched_gradients)
