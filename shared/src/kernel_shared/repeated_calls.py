"""Checks that a prepared call is repeated only for calls that it suits."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .testing import assert_same_bits, forget_prepared_calls, recorded_preparations


def assert_every_parameter_counts(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any],
    no_effect: tuple[str, ...] = (),
) -> None:
    """Change each parameter in turn after a first call. The result must change, to that of a call with nothing cached.

    `changes` has another value for every parameter but `backend`, so a new parameter fails here until it has one.
    `no_effect` names those that may only change the time taken. A result includes the tensors that the call wrote to.
    """
    assert set(changes) == set(inspect.signature(function).parameters) - {"backend"}

    def result(**changed: Any) -> list[Tensor]:
        own = tree_map_only(
            Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), {**arguments, **changed}
        )
        versions = [(x, x._version) for x in tree_leaves(own) if isinstance(x, Tensor)]
        outputs = [x for x in tree_leaves(function(**own, backend="triton")) if x is not None]
        leaves = [x for x, _ in versions if x.requires_grad]
        if differentiable := [x for x in outputs if x.requires_grad]:
            weights = [x.detach().nan_to_num(0, 0, 0).cos() for x in differentiable]
            outputs += torch.autograd.grad(differentiable, leaves, weights, materialize_grads=True)
        return [x.detach().double() for x in outputs + [x for x, version in versions if x._version != version]]

    forget_prepared_calls()
    first = result()
    with recorded_preparations() as prepared:
        assert_same_bits(result(), first)
    assert not prepared, "the same call was prepared twice"
    after_first = {name: result(**{name: value}) for name, value in changes.items()}
    for name, value in changes.items():
        forget_prepared_calls()
        assert_same_bits(after_first[name], result(**{name: value}))
        same = len(first) == len(after_first[name]) and all(map(_equal, first, after_first[name]))
        assert name in no_effect or not same, f"changing {name} left the result as it was"


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(torch.isclose(a, b, rtol=0, atol=0, equal_nan=True).all())
