"""The stand-in for a model's rotation function: it runs the kernel for the calls that the probe covered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import needs_grad, uses_triton
from .._common.launch_cache import find_call, remember
from .._rotate import ops
from ._conventions import Layout, compute, operands, options_for
from ._probe import COMPLEX_DTYPES, REAL_DTYPES, Finding
from ._report import Patch
from ._roles import Usage, roles_of


class Rotation:
    """Stands in for `original` in one layer, and adds that layer's name to the report when it calls the kernel."""

    def __init__(self, layer: str, report: Patch, original: Callable[..., Any], findings: dict[Usage, Finding]) -> None:
        self.layer, self.report, self.original, self.findings = layer, report, original, findings
        self.roles = roles_of(original)
        # Layers that the probe found alike share their prepared calls. A string keeps its hash.
        self._owner = repr(findings)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (bound := self.roles.bind(arguments, keywords)) is None:
            return self.original(*arguments, **keywords)
        usage, tensors = bound[0], (*bound[1:], None)
        key, call = find_call(self._owner, tensors, usage)
        if call is None:
            if (found := self.find(*bound)) is None:
                return self.original(*arguments, **keywords)
            call = _prepare(key, found[0], found[1], tensors)
        if not torch.compiler.is_compiling():  # A compiled graph would be guarded on the set, and so be recompiled.
            self.report.ran.add(self.layer)
        results = call(*tensors)
        return results if usage[0] else results[0]

    def find(self, usage: Usage, q: Any, k: Any, cos: Any, sin: Any) -> tuple[Finding, Layout] | None:
        """What the probe found for such a call, or `None` if the kernel cannot take it."""
        for setting in usage:
            if setting is not None and not isinstance(setting, (int, float, str)):
                return None
        finding = self.findings.get(usage)
        if finding is None or (sin is None) != (finding.convention.columns == "complex"):
            return None
        dtypes = COMPLEX_DTYPES if sin is None else REAL_DTYPES
        k, sin = q if k is None else k, cos if sin is None else sin
        for x in (q, k, cos, sin):
            if not isinstance(x, Tensor) or x.device != q.device:
                return None
        if (
            (q.dtype, cos.dtype) in dtypes
            and (k.dtype, k.ndim, sin.dtype, sin.shape) == (q.dtype, q.ndim, cos.dtype, cos.shape)
            and has_kernel(q.device)
            and not needs_grad(cos, sin)
        ):
            for layout in finding.layouts:
                if _fits(layout, finding.convention.features_per_column, q, k, cos):
                    return finding, layout
        return None


def has_kernel(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu") and uses_triton(None, device)


def _fits(layout: Layout, features_per_column: int, q: Tensor, k: Tensor, cos: Tensor) -> bool:
    if (q.ndim, cos.ndim) != (len(layout.states), len(layout.tables)):
        return False
    for index, axis in enumerate(layout.states):
        if axis != "h" and q.shape[index] != k.shape[index]:
            return False
    for index, axis in enumerate(layout.tables):
        if axis in "b1" and cos.shape[index] != 1 and (axis == "1" or cos.shape[index] != q.shape[0]):
            return False
    rotated, size = cos.shape[-1] * features_per_column, q.shape[-1]
    rows, tokens = cos.shape[layout.tables.index("t")], q.shape[layout.token_axis]
    return (
        rotated % 2 == 0
        and (0 < rotated < size if "features" in layout.span else rotated == size)
        and (rows < tokens if "tokens" in layout.span else rows == tokens)
    )


def _prepare(key: Any, finding: Finding, layout: Layout, tensors: tuple[Any, ...]) -> Callable[..., Any]:
    """The kernel's own prepared call if it can take the tensors as they come, which costs the host least."""
    if key is not None and layout.span != "last tokens":
        own = operands(finding.convention, layout, *tensors[:4])
        if all(x is y for x, y in zip(own, tensors, strict=False)):
            return ops.prepare(key, tensors, options_for(finding.convention, layout, own[0], own[2]))
    return remember(key, partial(compute, ops.rotate, finding.convention, layout))
