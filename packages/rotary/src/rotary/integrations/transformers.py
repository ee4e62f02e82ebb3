"""Hugging Face transformers: `patch(model)` makes the attention layers of one model rotate with the kernel."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import Tensor

from .. import _ops
from .._dispatch import needs_grad, uses_triton
from .._shortcuts import SHORTCUTS, shortcut_key
from ._probe import DTYPE_PAIRS, Call, Convention, identify

__all__ = ["Patch", "patch"]

_ROTATION_NAME = re.compile(r"apply_\w*(rotary|rope)")


@dataclass
class Patch:
    """What `patch` did. Print it for a summary. As a context manager, it undoes the patch on exit."""

    patched: dict[str, str] = field(default_factory=dict)
    """The name of each changed module, and the convention that it follows."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """The name of each other module that calls a rotation, and why it was not changed."""
    _changes: list[tuple[torch.nn.Module, MethodType, object]] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Restore the model. Calling this again is harmless."""
        while self._changes:
            module, ours, previous = self._changes.pop()
            attribute = _forward_attribute(module)
            if vars(module).get(attribute) is not ours:
                # Something has since wrapped our method, which then has to find the original functions itself.
                scope = ours.__func__.__globals__
                scope.update({name: x.original for name, x in scope.items() if isinstance(x, _Rotation)})
            elif previous is None and attribute == "forward":
                delattr(module, attribute)
            else:
                setattr(module, attribute, previous or MethodType(type(module).forward, module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = []
        for verb, modules in (("Patched", self.patched), ("Left alone", self.left_alone)):
            for detail in dict.fromkeys(modules.values()):
                first, *others = [name for name in modules if modules[name] == detail]
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {detail}")
        return "\n".join(lines) or "Patched nothing: no module's forward calls a known rotation function"


def patch(model: torch.nn.Module) -> Patch:
    """Replace each rotation function that `model`'s layers call, if a probe shows that the kernel gives the same bits.

    Other models, even of the same class, are not affected. A call of a kind that the probe did not cover, or on a
    device that the kernel does not run on, still goes to the model's own function.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    report = Patch()
    probed: dict[object, _Rotation | None] = {}
    for path, module in model.named_modules():
        attribute = _forward_attribute(module)
        method = getattr(module, attribute)
        outer = getattr(method, "__func__", None)
        forward = inspect.unwrap(outer or type(module).forward)
        functions = _rotations_called_by(forward)
        if not functions:
            continue
        name = path or type(module).__name__
        if forward is not outer:
            report.left_alone[name] = "its forward is wrapped by a decorator or a hook"
            continue
        if any(isinstance(function, _Rotation) for function in functions.values()):
            report.left_alone[name] = "it is already patched"
            continue
        for function in functions.values():
            if function not in probed:
                found = identify(function)
                probed[function] = None if found is None else _Rotation(function, *found)
        ours = {label: rotation for label, function in functions.items() if (rotation := probed[function])}
        if not ours:
            report.left_alone[name] = f"{' or '.join(functions)} did not match any of the kernel's conventions"
            continue
        replacement = MethodType(_with_globals(forward, ours), module)
        report._changes.append((module, replacement, vars(module).get(attribute)))
        setattr(module, attribute, replacement)
        report.patched[name] = "; ".join(
            f"{label} {ours[label].convention.describe()}" if label in ours else f"{label} did not match and stays"
            for label in functions
        )
    return report


class _Rotation:
    """Stands in for `original`."""

    def __init__(self, original: Callable[..., Any], convention: Convention, calls: tuple[Call, ...]) -> None:
        self.original, self.convention, self.calls = original, convention, calls

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        head_axis = options.get("unsqueeze_dim", 1)
        plain = len(arguments) == 4 and len(options) == ("unsqueeze_dim" in options)
        if not (plain and self._was_probed(head_axis, *arguments)):
            return self.original(*arguments, **options)
        q, k, cos, sin = self.convention.operands(*arguments)
        q, k, form = q.transpose(head_axis, 2), k.transpose(head_axis, 2), self.convention.form
        key = shortcut_key((q, k, cos, sin), ("transformers", *form))
        if key is not None and (shortcut := SHORTCUTS.get(key)):
            results = shortcut(q, k, cos, sin, None, None, None)
        else:
            results = _ops.rotate(q, k, cos, sin, None, None, None, form, key)
        return results[0].transpose(head_axis, 2), results[1].transpose(head_axis, 2)

    def _was_probed(self, head_axis: int, *tensors: Any) -> bool:
        if head_axis not in (1, 2) or not all([isinstance(x, Tensor) for x in tensors]):  # noqa: C419
            return False
        q, k, cos, sin = tensors
        if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or sin.shape != cos.shape:
            return False
        batch, tokens, size = q.shape[0], q.shape[3 - head_axis], q.shape[3]
        rotated = cos.shape[2] * self.convention.features_per_column
        return (
            (k.shape[0], k.shape[3 - head_axis], k.shape[3], cos.shape[1]) == (batch, tokens, size, tokens)
            and (cos.shape[0] == 1 or cos.shape[0] == batch)
            and rotated % 2 == 0
            and rotated <= size
            and (True if rotated < size else False, head_axis) in self.calls  # noqa: SIM210
            and (q.dtype, cos.dtype) in DTYPE_PAIRS
            and (k.dtype, sin.dtype) == (q.dtype, cos.dtype)
            and q.device == k.device == cos.device == sin.device
            and q.device.type in ("cuda", "cpu")
            and uses_triton(None, q.device)
            and not needs_grad(cos, sin)
        )


def _forward_attribute(module: torch.nn.Module) -> str:
    """accelerate's `device_map` hooks take the place of `forward`, and keep the real one under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") and "_old_forward" in vars(module) else "forward"


def _rotations_called_by(forward: object) -> dict[str, Callable[..., Any]]:
    if not isinstance(forward, FunctionType):
        return {}
    names = [name for name in forward.__code__.co_names if _ROTATION_NAME.search(name)]
    return {name: forward.__globals__[name] for name in names if callable(forward.__globals__.get(name))}


def _with_globals(function: Any, changes: dict[str, Any]) -> FunctionType:
    """A copy of `function` that sees other globals. Changing the real ones would affect every model of its class."""
    # Given a module's name, torch.compile would look the globals up in that module.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"} | changes
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy
