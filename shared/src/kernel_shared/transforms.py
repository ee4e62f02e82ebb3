"""PyTorch's ways of differentiating and batching a function of one tensor, for each package's `test_transforms.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad

from .accuracy import assert_close
from .testing import compiled

Function: TypeAlias = Callable[[Tensor], Tensor]
Mode: TypeAlias = Callable[[Function, Tensor], Tensor]

# `vmap` warns that it loops over the samples, and `linearize` warns about a graph of its own making.
IGNORE_PYTORCH_WARNINGS = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore:Attempted to insert a get_attr Node"
)


def _pair(x: Tensor) -> Tensor:
    return torch.stack((x, x.flip(-1)))


def _loss(function: Function) -> Function:
    return lambda x: (function(x) * x.detach().cos()).square().sum()


def _from_two_numbers(function: Function, x: Tensor) -> Function:
    """A function with two inputs and two outputs, because a Jacobian takes a launch for each."""
    return lambda mix: (function(mix[0] * x + mix[1] * x.flip(-1)) * x.cos()).reshape(2, -1).square().sum(1)


def jvp(function: Function, x: Tensor) -> Tensor:
    return func.jvp(function, (x,), (x.cos(),))[1]


def dual_tensor(function: Function, x: Tensor) -> Any:
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def jvp_of_vmap(function: Function, x: Tensor) -> Tensor:
    return jvp(func.vmap(function), _pair(x))


def hessian(function: Function, x: Tensor) -> Tensor:
    return func.hessian(_from_two_numbers(function, x))(x.new_ones(2))


def linearize(function: Function, x: Tensor) -> Tensor:
    return func.linearize(function, x)[1](x.cos())


def compiled_jvp(function: Function, x: Tensor) -> Tensor:
    return compiled(lambda x: jvp(function, x))(x)


def jvp_of_another_tensor(function: Function, x: Tensor) -> Tensor:
    return jvp(lambda other: other * function(x), x.sin())


def grad(function: Function, x: Tensor) -> Tensor:
    return func.grad(_loss(function))(x)


def vjp(function: Function, x: Tensor) -> Tensor:
    pull_back = func.vjp(function, x)[1]
    with torch.no_grad():  # This is what would send the backward pass straight to the launcher.
        return pull_back(x.cos())[0]


def jacrev(function: Function, x: Tensor) -> Tensor:
    return func.jacrev(_from_two_numbers(function, x))(x.new_ones(2))


def vmap_of_grad(function: Function, x: Tensor) -> Tensor:
    return func.vmap(func.grad(_loss(function)))(_pair(x))


def grad_of_vmap(function: Function, x: Tensor) -> Tensor:
    return grad(func.vmap(function), _pair(x))


def compiled_grad(function: Function, x: Tensor) -> Tensor:
    return compiled(lambda x: grad(function, x))(x)


def grad_of_grad(function: Function, x: Tensor) -> Tensor:
    return grad(partial(grad, function), x)


def batched_gradients(function: Function, x: Tensor) -> Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, _pair(x.cos()), is_grads_batched=True)[0]


def vmap(function: Function, x: Tensor) -> Tensor:
    return func.vmap(function)(_pair(x))


def functionalize(function: Function, x: Tensor) -> Tensor:
    return func.functionalize(function)(x)


def exported(function: Function, x: Tensor) -> torch.export.ExportedProgram:
    class Module(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return function(x)

    return torch.export.export(Module(), (x,))


FORWARD_MODES = (jvp, dual_tensor, jvp_of_vmap, hessian, linearize)
REVERSE_MODES = (grad, vjp, jacrev, vmap_of_grad, grad_of_vmap)


def assert_matches_reference(mode: Mode, function: Callable[..., Tensor], x: Tensor) -> None:
    """`function` takes x and `backend`, and returns a tensor of x's shape."""
    expected = mode(partial(function, backend="reference"), x.double())
    assert_close(mode(partial(function, backend="triton"), x), expected)


def assert_refused(mode: Mode, function: Callable[..., Tensor], x: Tensor, reason: str) -> None:
    """The kernel is refused, and the way out that the message names does work."""
    # Dynamo wraps an error in a RuntimeError of its own, and may escape the quotes.
    with pytest.raises((RuntimeError, ValueError), match=rf"{reason}.*backend=\\?'reference"):
        mode(partial(function, backend="triton"), x)
    assert mode(partial(function, backend="reference"), x).isfinite().all()
