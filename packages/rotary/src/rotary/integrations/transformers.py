"""Hugging Face transformers: `patch(model)` makes the attention layers of one model rotate with the kernel."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import needs_grad, uses_triton
from .._common.launch_cache import find_call
from .._rotate import ops
from ._probe import DTYPE_PAIRS, Call, Convention, identify, takes_fewer_queries
from ._sites import Site, evaluate, find_sites

__all__ = ["Patch", "patch"]

_ROTATION_NAME = re.compile(r"apply_\w*(rotary|rope)")


@dataclass
class Patch:
    """What `patch` did. Print it for a summary. As a context manager, it undoes the patch on exit."""

    patched: dict[str, str] = field(default_factory=dict)
    """The name of each changed module, and the convention that it follows."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """The name of each other module that calls a rotation, and why it was not changed."""
    conditional: dict[str, str] = field(default_factory=dict, kw_only=True)
    """Those of `patched` that may or may not reach the kernel, and what that depends on."""
    ran: set[str] = field(default_factory=set, kw_only=True)
    """The names of the modules that have called the kernel so far. Compiled calls are not recorded."""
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

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = []
        certain = {name: detail for name, detail in self.patched.items() if name not in self.conditional}
        groups = {"Patched": certain, "May not run the kernel in": self.conditional, "Left alone": self.left_alone}
        for verb, modules in groups.items():
            for detail in dict.fromkeys(modules.values()):
                first, *others = [name for name in modules if modules[name] == detail]
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {detail}")
        return "\n".join(lines) or "Patched nothing: no module's forward calls a known rotation function"


def patch(model: torch.nn.Module) -> Patch:
    """Replace each rotation function that `model`'s layers call, if a probe shows that the kernel gives the same bits.

    Other models, even of the same class, are not affected. A call of a kind that the probe did not cover, or on a
    device that the kernel does not run on, still goes to the model's own function. A layer whose settings keep it
    from the kernel is left alone, and one whose inputs decide is reported as conditional.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    report = Patch()
    probe, sites_of = functools.cache(identify), functools.cache(find_sites)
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
        ours = {
            label: _Rotation(name, report.ran, function, *found)
            for label, function in functions.items()
            if (found := probe(function))
        }
        if not ours:
            report.left_alone[name] = f"{' or '.join(functions)} did not match any of the kernel's conventions"
            continue
        sites = sites_of(forward, tuple(functions))
        refusals = [_refusal(site, ours.get(site.label), module) for site in sites]
        if all(refusals):
            report.left_alone[name] = "; ".join(dict.fromkeys(refusals))
            continue
        replacement = MethodType(_with_globals(forward, ours), module)
        report._changes.append((module, replacement, vars(module).get(attribute)))
        setattr(module, attribute, replacement)
        served = [site for site, refusal in zip(sites, refusals, strict=True) if not refusal]
        doubts, label = min((_doubts(site, ours[site.label], module), site.label) for site in served)
        report.patched[name] = f"{label} {ours[label].convention.describe()}"
        if doubts:
            report.conditional[name] = f"it does only if {' and '.join(doubts)}"
    return report


class _Rotation:
    """Stands in for `original` in one layer, and adds that layer's name to `ran` when it calls the kernel."""

    def __init__(
        self, layer: str, ran: set[str], original: Callable[..., Any], convention: Convention, calls: tuple[Call, ...]
    ) -> None:
        self.layer, self.ran, self.original, self.convention, self.calls = layer, ran, original, convention, calls
        # Layers that the probe found alike share their prepared calls. A string keeps its hash.
        self._owner = repr((convention, calls))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 4 or len(keywords) != ("unsqueeze_dim" in keywords):
            return self.original(*arguments, **keywords)
        head_axis = keywords.get("unsqueeze_dim", 1)
        interleaved, per_pair, round_once = self.convention.form
        tensors, options = (*arguments, None), ops.Options(interleaved, per_pair, None, False, head_axis, round_once)
        key, call = find_call(self._owner, tensors, options)
        if call is None and not self._was_probed(head_axis, *arguments):
            return self.original(*arguments, **keywords)
        if not torch.compiler.is_compiling():  # A compiled graph would be guarded on the set, and so be recompiled.
            self.ran.add(self.layer)
        if call is None:
            q, k, cos, sin = self.convention.operands(*arguments)
            if q.stride(3) != 1:  # The results take the inputs' layout, and SDPA's fused kernels refuse this one.
                q, k = q.contiguous(), k.contiguous()
            if q is not arguments[0] or k is not arguments[1] or cos is not arguments[2]:
                return ops.rotate((q, k, cos, sin, None), options)
            call = ops.prepare(key, tensors, options)
        return call(*tensors)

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
            and _has_kernel(q.device)
            and not needs_grad(cos, sin)
        )


def _has_kernel(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu") and uses_triton(None, device)


def _refusal(site: Site, rotation: _Rotation | None, layer: torch.nn.Module) -> str:
    """Why `layer` never reaches the kernel at `site`, or "" if it may."""
    for condition in site.conditions:
        if condition.holds(layer) is False:
            return f"it calls {site.label} only if {condition.describe()}, which is not the case"
    if rotation is None:
        return f"{site.label} did not match any of the kernel's conventions"
    if site.call is not None and (
        len(site.call.args) != 4
        or any(keyword.arg != "unsqueeze_dim" for keyword in site.call.keywords)
        or _head_axis(site, layer) not in (None, *(call.head_axis for call in rotation.calls))
    ):
        return f"it calls {site.label} with arguments that the probe does not cover"
    return ""


def _doubts(site: Site, rotation: _Rotation, layer: torch.nn.Module) -> list[str]:
    """What has to be true for `layer` to reach the kernel at `site`, and is not known to be."""
    doubts = [condition.describe() for condition in site.conditions if condition.holds(layer) is None]
    if _head_axis(site, layer) is None:
        doubts.append(f"the probe covers the arguments of {site.label}")
    if takes_fewer_queries(rotation.original, rotation.convention):
        doubts.append("there are as many queries as keys")
    if not all(_has_kernel(weight.device) for weight in layer.parameters()):
        doubts.append("it runs on a GPU")
    if any(weight.dtype == torch.float64 for weight in layer.parameters()):
        doubts.append("it is cast from float64")
    return list(dict.fromkeys(doubts))


def _head_axis(site: Site, layer: torch.nn.Module) -> object:
    """The call's `unsqueeze_dim`, or `None` if that is not known."""
    if site.call is None:
        return None
    return evaluate(site.call.keywords[0].value, layer) if site.call.keywords else 1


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
