"""Decides what to replace in each layer, makes the replacement, and writes the report."""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from .._common.arguments import check_flag
from ._deferral import HELPERS, defer_norms
from ._fusion import FusingRotation
from ._probe import Finding, identify
from ._report import Patch
from ._roles import Usage, roles_of
from ._rotation import Rotation, has_kernel
from ._sites import Site, evaluate, find_sites
from ._source import ROTATION_NAME, Source, global_names, rewrap

_ORIGINALS = "_rotary_originals"
"""A patched function has, under this global name, what its other globals must be for it to act as before."""


class Replacement(NamedTuple):
    function: Any
    description: str
    doubts: list[str]
    """What has to be true for it to reach the kernel, and is not known to be."""
    shared: Any
    """The copy that all alike layers run when compiled, or each would be compiled anew. It reports another's name."""


class _Verdict(NamedTuple):
    site: Site
    refusal: str
    """Why the layer never reaches the kernel there, or "" if it may."""
    findings: Mapping[Usage, Finding] = {}
    states: tuple[ast.expr, ...] = ()
    doubts: tuple[str, ...] = ()
    helper: Replacement | None = None
    """For a function that is no rotation itself, but calls one."""


class Patcher:
    """One call of `patch`."""

    def __init__(self, model: torch.nn.Module, fuse_norm: bool) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        check_flag("fuse_norm", fuse_norm)
        self.layers = [(path or type(model).__name__, module) for path, module in model.named_modules()]
        self.report, self._fuse_norm = Patch(), fuse_norm
        self._probe, self._read = functools.cache(identify), functools.cache(Source)
        self._shared: dict[tuple[Any, str], FunctionType] = {}

    def patch_forward(self, name: str, layer: torch.nn.Module) -> None:
        attribute = _forward_attribute(layer)
        function, previous = getattr(getattr(layer, attribute), "__func__", None), vars(layer).get(attribute)
        replacement = self.replace(name, layer, function or type(layer).forward, (layer,), hooked=function is None)
        if replacement is None:
            return
        own, shared = replacement.function, replacement.shared

        @functools.wraps(own)
        def forward(*arguments: Any, **keywords: Any) -> Any:
            return (shared if torch.compiler.is_compiling() else own)(*arguments, **keywords)

        ours = MethodType(forward, layer)
        setattr(layer, attribute, ours)

        def undo() -> None:
            attribute = _forward_attribute(layer)
            if vars(layer).get(attribute) is not ours:
                disarm(replacement)
            elif previous is None and attribute == "forward":
                delattr(layer, attribute)
            else:
                setattr(layer, attribute, previous or MethodType(type(layer).forward, layer))

        self.report._changes.append(undo)

    def replace(
        self, name: str, layer: torch.nn.Module, function: Any, owners: tuple[object, ...], hooked: bool = False
    ) -> Replacement | None:
        """A copy of `function` that uses the kernel. Its first arguments are `owners`. Reports it under `name`."""
        inner = inspect.unwrap(function)
        if not _names_a_rotation(inner, owners):
            return None
        if _ORIGINALS in inner.__globals__:
            outcome: Replacement | str = "it is already patched"
        elif hooked or rewrap(function, inner) is None:
            outcome = "its forward is wrapped by a decorator or a hook"
        else:
            outcome = self._rewrite(name, inner, dict(zip(inner.__code__.co_varnames, owners, strict=False)))
        if isinstance(outcome, str):
            self.report.left_alone[name] = outcome
            return None
        self.report.patched[name] = outcome.description
        if doubts := outcome.doubts + _doubts_about_weights(layer):
            self.report.conditional[name] = f"it does only if {' and '.join(dict.fromkeys(doubts))}"
        return outcome._replace(function=rewrap(function, outcome.function), shared=rewrap(function, outcome.shared))

    def _rewrite(self, name: str, function: Any, owners: Mapping[str, Any]) -> Replacement | str:
        """The replacement, or why there is none."""
        source = self._read(function)
        tree, originals = source.parse(), source.rotations()
        verdicts = [self._judge(name, site, originals[site.label], owners) for site in find_sites(tree, originals)]
        served = [verdict for verdict in verdicts if not verdict.refusal]
        if not served:
            refusals = dict.fromkeys(verdict.refusal for verdict in verdicts)
            return "; ".join(refusals) or "it rotates in a method or a closure, which the probe cannot call"
        states = [state for verdict in served for state in verdict.states]
        norms = defer_norms(tree, states, owners) if self._fuse_norm and source.can_change else {}
        findings: dict[str, dict[Usage, Finding]] = {}
        # A setting may be changed later, so the sites that it now rules out are replaced too.
        for verdict in verdicts:
            if verdict.findings:
                findings.setdefault(verdict.site.label, {}).update(verdict.findings)
        stand_in = FusingRotation if norms else Rotation
        changes: dict[str, Any] = {x: stand_in(name, self.report, originals[x], found) for x, found in findings.items()}
        changes = {verdict.site.label: verdict.helper.function for verdict in served if verdict.helper} | changes
        changes |= {**norms, **HELPERS, _ORIGINALS: originals | dict.fromkeys(norms, _call)}

        best = min(served, key=lambda verdict: len(verdict.doubts))
        how = best.helper.description if best.helper else next(iter(best.findings.values())).convention.describe()
        description = how if best.helper else f"{best.site.label} {how}"
        description += f", and may take in {', '.join(sorted(norms))}" if norms else ""
        copy = source.copy(changes, tree if norms or source.moved else None)
        kind = repr((findings, sorted(changes), [vars(norm) for norm in norms.values()], ast.unparse(tree)))
        return Replacement(copy, description, [*best.doubts], self._shared.setdefault((function, kind), copy))

    def _judge(self, name: str, site: Site, function: Callable[..., Any], owners: Mapping[str, Any]) -> _Verdict:
        usages, states, are_known = _usages(site, function, owners)
        findings = {usage: finding for usage in usages if (finding := self._probe(function, usage))}
        for condition in site.conditions:
            if condition.holds(owners) is False:
                refusal = f"it calls {site.label} only if {condition.describe()}, which is not the case"
                return _Verdict(site, refusal, findings)
        doubts = [condition.describe() for condition in site.conditions if condition.holds(owners) is None]
        if not findings:
            # A helper has no owners, so its own helpers are not searched, and nor is one that calls itself.
            helper = self._rewrite(name, function, {}) if owners and _names_a_rotation(function, ()) else None
            if isinstance(helper, Replacement):
                return _Verdict(site, "", doubts=(*doubts, *helper.doubts), helper=helper)
            return _Verdict(site, f"{site.label} did not match any of the kernel's conventions, as it is called here")
        if not are_known:
            doubts.append(f"the probe covers the arguments of {site.label}")
        if any(finding.takes_fewer_queries for finding in findings.values()):
            doubts.append("there are as many queries as keys")
        return _Verdict(site, "", findings, states, tuple(doubts))


def disarm(replacement: Replacement) -> None:
    """Makes a replacement act as the original, for when something else has taken hold of it."""
    for function in (replacement.function, replacement.shared):
        scope = inspect.unwrap(function).__globals__
        scope.update(scope.pop(_ORIGINALS, {}))


def _call(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return module(x)


def _usages(
    site: Site, function: Callable[..., Any], owners: Mapping[str, Any]
) -> tuple[list[Usage], tuple[ast.expr, ...], bool]:
    """How `site` may use `function`, the arguments that it rotates, and whether the source settles the usage."""
    roles = roles_of(function)
    if site.call is None:
        has_keys, values, states = len(roles.states) == 2, [ast.Name("unknown")] * len(roles.settings), []
    elif bound := roles.bind(site.call.args, {keyword.arg: keyword.value for keyword in site.call.keywords}):
        (has_keys, *values), states = bound[0], [x for x in bound[1:3] if x is not None]
    else:
        return [], (), True
    choices: list[list[Any]] = []
    are_known = site.call is not None
    for (setting, default), value in zip(roles.settings, values, strict=True):
        known = evaluate(value, owners) if isinstance(value, ast.expr) else value
        if isinstance(known, int | float | str) or (known is None and not isinstance(value, ast.expr)):
            choices.append([known])
        else:
            guesses = [default] if isinstance(default, int | float | str | None) else []
            choices.append(guesses + ([1, 2] if setting.endswith("_dim") else []))
            are_known = False
    return list(itertools.product([has_keys], *choices)), tuple(states), are_known


def _names_a_rotation(function: Any, owners: tuple[object, ...]) -> bool:
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return False
    code = function.__code__
    inner = [x.co_name for x in code.co_consts if inspect.iscode(x)]
    return any(
        name in inner
        or name in code.co_varnames[code.co_argcount :]
        or any(callable(x) for x in (function.__globals__.get(name), *[getattr(x, name, None) for x in owners]))
        for name in filter(ROTATION_NAME.search, (*global_names(code), *inner))
    )


def _doubts_about_weights(layer: torch.nn.Module) -> list[str]:
    weights = list(layer.parameters())
    on_gpu, wide = all(has_kernel(x.device) for x in weights), any(x.dtype == torch.float64 for x in weights)
    return ["it runs on a GPU"] * (not on_gpu) + ["it is cast from float64"] * wide


def _forward_attribute(module: torch.nn.Module) -> str:
    """accelerate's `device_map` hooks take the place of `forward`, and keep the real one under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") and "_old_forward" in vars(module) else "forward"
