# A copy of shared/src/kernel_shared/copied/transforms.py. Edit that file and run `nox -s sync`.
"""Makes operators work under `torch.func`, or refuse by name.

Left alone, a custom operator drops forward-mode tangents silently, and fails under `torch.func.grad`. Both are settled
here in the operator's autograd kernel. The dispatcher runs that kernel once for each level of a nest of transforms,
with that level's tensors, and also while `torch.compile` traces and in an exported graph.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import internals
from .internals import CustomOpDef


def register_backward(
    op: CustomOpDef, name: str, backward: Callable[..., Any], save: Callable[..., None] | None = None
) -> None:
    """`op.register_autograd`, for `torch.func` too. Tangents are refused. `name` is the public function's."""
    op.register_autograd(backward, setup_context=save)
    returns_list = isinstance(internals.schema_of(op).returns[0].type, torch.ListType)

    class OneLevel(internals.SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            *arguments, keyset = inputs
            output = internals.call_below_autograd(op, keyset, *arguments)
            if save is not None:
                save(ctx, tuple(arguments), output)
            return tuple(output) if returns_list else output

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return backward(ctx, *gradients)

    def record(keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        with internals.enable_single_level_autograd_function():
            output = OneLevel.apply(*arguments, keyset)  # type: ignore[attr-defined]
        return list(output) if returns_list else output

    _replace_autograd_kernel(op, name, record, takes_over=internals.in_torch_func)


def refuse_backward(op: CustomOpDef, name: str, missing: str) -> None:
    """`missing` is "gradient", or "second derivative" for an operator that computes gradients."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"the kernels of {name} have no {missing}; pass backend='reference'")

    register_backward(op, name, refuse)


def register_in_place(op: CustomOpDef, name: str, with_gradient: Callable[..., None]) -> None:
    """For an operator that writes to its arguments, `with_gradient` runs in its place when one needs a gradient.

    PyTorch takes no backward function for such an operator, and would differentiate as if it had written nothing.
    """
    _replace_autograd_kernel(op, name, lambda _keyset, *arguments: with_gradient(*arguments), takes_over=lambda: True)


def _replace_autograd_kernel(
    op: CustomOpDef, name: str, record: Callable[..., Any], takes_over: Callable[[], bool]
) -> None:
    """`record` runs in place of the stock kernel if a gradient is needed and `takes_over()`."""
    stock_kernel = internals.stock_autograd_kernel(op)

    def kernel(keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        if internals.in_forward_mode() and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"the kernels of {name} have no forward-mode derivative; pass backend='reference'"
            )
        if torch.is_grad_enabled() and internals.any_requires_grad(*arguments) and takes_over():
            return record(keyset, *arguments)
        return stock_kernel(keyset, *arguments)

    # These take precedence over the key "Autograd", which holds the stock kernel.
    for key in ("AutogradCPU", "AutogradCUDA"):
        internals.register_kernel(op, key, kernel)


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def register_vmap_loop(op: CustomOpDef) -> None:
    """Run `op` once for each sample.

    PyTorch's own loop takes no operator that returns a list or writes to an argument. It also warns, and in torch 2.14
    that warning turns a refusal into a `SystemError`.
    """

    def loop(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, int | None]:
        if info.batch_size == 0:
            raise NotImplementedError("the kernels have no vmap over an empty axis; pass backend='reference'")
        for parameter, x, axis in zip(internals.schema_of(op).arguments, arguments, axes, strict=False):
            if parameter.is_write and x is not None and axis is None:
                raise ValueError(f"vmap must map over {parameter.name}, or every sample would write to the same one")
        samples = [
            op(*(x.select(axis, i) if isinstance(axis, int) else x for x, axis in zip(arguments, axes, strict=True)))
            for i in range(info.batch_size)
        ]
        if samples[0] is None:
            return None, None
        return internals.tree_map(lambda *outputs: torch.stack(outputs), *samples), 0

    op.register_vmap(loop)
