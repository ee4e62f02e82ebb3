"""Registers an operation with PyTorch, and chooses for each call how it runs.

| The call                                              | Goes through                                |
| ----------------------------------------------------- | ------------------------------------------- |
| Is traced or transformed, or has a tensor subclass    | The `torch.library` operator                |
| Needs a gradient                                      | An `autograd.Function`, which costs less    |
| Is anything else                                      | Nothing                                     |

All three end in a prepared call.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import internals, transforms
from .dispatch import OP_NAMESPACE, is_traced, needs_grad
from .launch_cache import Call, Tensors, find_call, look_up, prepare_call


class Backward(NamedTuple):
    """Both functions find the call's record in `ctx.options`, and its launcher's workspace in `ctx.workspace`."""

    save: Callable[[Any, Tensors, Tensors], None]
    """Takes `ctx`, the tensors and the outputs."""
    differentiate: Callable[..., Sequence[Tensor | None]]
    """Takes `ctx` and a gradient for each of the `results`. Returns those of the leading tensors."""
    results: int
    """How many outputs have a gradient. An eager call with autograd returns only these."""


class Refused(NamedTuple):
    missing: str
    """Either "gradient", or "second derivative" for an operator that computes gradients."""


class InPlace(NamedTuple):
    """For an operator that writes to its arguments. An eager call never asks autograd."""

    with_gradient: Callable[..., None]
    """Takes the tensors and the options, and runs in the operator's place when a tensor needs a gradient."""
    is_safe: Callable[..., bool] = lambda *_: True
    """Takes the real tensors. If they overlap so that the launcher cannot write to them, `with_gradient` runs too."""


class Operator:
    """An operation, as a function of its tensors and one record of options.

    Args:
        schema: The operator's. Exported graphs name it, so a new argument goes last, with a default. An argument that
            is not a tensor is the field of `options` with that name. With a `Backward`, the tensors come first.
        function: The public name that refusals give.
        options: A `NamedTuple` class.
        outputs: Takes the tensors and the options, and returns a tuple of empty outputs.
        launcher: As for `prepare_call`.
        gradient: Without one, the outputs are constants to every derivative.
        constants: The tensors that take no part in any derivative, even so.
        not_in_schema: The options that only the public function reads, beside `backend`. They need defaults.
        takes_workspace: Whether the last tensor is a `ctx.workspace`. The schema lacks it, and passes `None`.
    """

    def __init__(
        self,
        schema: str,
        *,
        function: str,
        options: Any,
        outputs: Callable[..., tuple[Tensor, ...]],
        launcher: str,
        gradient: Backward | Refused | InPlace | None = None,
        constants: Sequence[str] = (),
        not_in_schema: Sequence[str] = (),
        takes_workspace: bool = False,
    ) -> None:
        parsed = internals.parse_schema(schema)
        self._options, self._outputs, self._launcher, self._gradient = options, outputs, launcher, gradient
        self._names = [argument.name for argument in parsed.arguments]
        self._tensor_names = [name for name in self._names if name not in options._fields]
        if lost := set(options._fields) - {*self._names, *not_in_schema, "backend"}:
            raise TypeError(f"the schema of {parsed.name} lacks {sorted(lost)}, which a traced call would then ignore")
        self._order = [[*self._tensor_names, *options._fields].index(name) for name in self._names]
        self._is_constant = [gradient is None or name in constants for name in self._tensor_names]
        self._no_workspace = (None,) * takes_workspace
        self._returns = str(parsed).rpartition(" -> ")[2]

        written = [argument.name for argument in parsed.arguments if argument.is_write]
        self.op = torch.library.custom_op(
            f"{OP_NAMESPACE}::{parsed.name}", self._kernel, mutates_args=written, schema=schema[len(parsed.name) :]
        )
        self.op.register_fake(self._fake)
        transforms.register_vmap_loop(self.op)
        if isinstance(gradient, Backward):
            self._apply = internals.quick_apply(
                _autograd_function(f"{OP_NAMESPACE}_{parsed.name}_", gradient, len(parsed.returns))
            )
            transforms.register_backward(self.op, function, partial(_differentiate, gradient), self._save)
        elif isinstance(gradient, Refused):
            transforms.refuse_backward(self.op, function, gradient.missing)
        elif isinstance(gradient, InPlace):
            transforms.register_in_place(self.op, function, partial(self._call_with_record, gradient.with_gradient))

    def __call__(self, tensors: Tensors, options: Any) -> tuple[Any, ...]:
        """For arguments that need no checks."""
        key, call = find_call(self, tensors, options)
        return (call or self.prepare(key, tensors, options))(*tensors)

    def prepare(self, key: Hashable | None, tensors: Tensors, options: Any) -> Call:
        """The way to run a call whose arguments have passed their checks. `key` is from `find_call`."""
        if is_traced(*tensors):
            return partial(self._dispatch, options)
        with_autograd = None
        if needs_grad(*[x for x, constant in zip(tensors, self._is_constant, strict=False) if not constant]):
            if isinstance(self._gradient, Refused):  # The operator fails if it is differentiated, and only then.
                return partial(self._dispatch, options)
            if isinstance(self._gradient, Backward):
                detached = [index for index, x in enumerate(tensors) if self._is_constant[index] and needs_grad(x)]
                with_autograd = partial(_with_autograd, self._apply, options, detached)
        return prepare_call(key, self._launcher, tensors, self._outputs(*tensors, options), options, with_autograd)

    def _dispatch(self, options: Any, *tensors: Any) -> tuple[Any, ...]:
        pairs = zip(tensors, self._is_constant, strict=False)
        values = [*[x.detach() if constant and x is not None else x for x, constant in pairs], *options]
        return _as_tuple(self.op(*[values[index] for index in self._order]))

    def _split(self, arguments: Sequence[Any]) -> tuple[Tensors, Any]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        given = dict(zip(self._names, arguments, strict=False))
        tensors = (*[given.pop(name, None) for name in self._tensor_names], *self._no_workspace)
        return tensors, self._options(**{name: tuple(x) if type(x) is list else x for name, x in given.items()})

    def _call_with_record(self, function: Callable[..., Any], *arguments: Any) -> Any:
        tensors, options = self._split(arguments)
        return function(*tensors, options)

    def _kernel(self, *arguments: Any) -> Any:
        tensors, options = self._split(arguments)
        key, call = look_up(self._launcher, tensors, options)
        if call is None:
            if isinstance(self._gradient, InPlace) and not self._gradient.is_safe(*tensors):
                return self._gradient.with_gradient(*tensors, options)
            call = prepare_call(key, self._launcher, tensors, self._outputs(*tensors, options), options)
        return self._as_returned(call(*tensors))

    def _fake(self, *arguments: Any) -> Any:
        return self._as_returned(self._call_with_record(self._outputs, *arguments))

    def _as_returned(self, outputs: tuple[Tensor, ...]) -> Any:
        return list(outputs) if self._returns == "Tensor[]" else outputs[0] if len(outputs) == 1 else outputs or None

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        assert isinstance(self._gradient, Backward)
        (tensors, ctx.options), ctx.workspace, outputs = self._split(inputs), None, _as_tuple(output)
        ctx.mark_non_differentiable(*outputs[self._gradient.results :])
        self._gradient.save(ctx, tensors, outputs)


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return () if returned is None else (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _differentiate(backward: Backward, ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
    gradients = backward.differentiate(ctx, *grad_outputs[: backward.results])
    return *gradients, *(None,) * (len(ctx.needs_input_grad) - len(gradients))


def _autograd_function(name: str, backward: Backward, outputs: int) -> type[torch.autograd.Function]:
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        *tensors, call, ctx.options = inputs
        results = call(*tensors)
        ctx.workspace = results[outputs] if len(results) > outputs else None
        backward.save(ctx, tensors, results[:outputs])
        return results[: backward.results]

    def differentiate(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:  # Dynamo takes no `partial` here.
        return _differentiate(backward, ctx, *grad_outputs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    return type(name, (torch.autograd.Function,), methods)


def _with_autograd(apply: Callable[..., Any], options: Any, detached: list[int], call: Call) -> Call:
    if detached:  # Otherwise the backward pass would go on into their own graphs.
        return lambda *tensors: apply(
            *[x.detach() if i in detached else x for i, x in enumerate(tensors)], call, options
        )
    return lambda *tensors: apply(*tensors, call, options)
