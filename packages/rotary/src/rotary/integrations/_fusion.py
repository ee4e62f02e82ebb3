"""Computes an RMSNorm inside the rotation that follows it.

A norm's call returns a `Deferred`, which can be transposed or concatenated. A rotation that gets one runs the fused
kernel. `_deferral.py` edits the layer so that any other use first calls `force`, which runs the model's own norm.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.arguments import KERNEL_FLOATS
from .._common.dispatch import PLAIN_TENSORS
from .._norm import ops
from .._rotate.layout import swap_heads
from ._conventions import operands
from ._rotation import Rotation


class Norm:
    """Stands in for the call of a module that computes `x * rsqrt(mean(x ** 2) + eps) * (weight + offset)`."""

    def __init__(self, kind: type[Any], eps_name: str, offset: int) -> None:
        self.kind, self.eps_name, self.offset = kind, eps_name, offset

    def __call__(self, module: Any, x: Tensor) -> Any:
        # Hooks may shard or offload the weight, or want to see the result.
        if (
            type(module) is self.kind
            and not (module._forward_hooks or module._forward_pre_hooks)
            and not (module._backward_hooks or module._backward_pre_hooks)
            and "forward" not in module.__dict__
            and type(weight := module.weight) in PLAIN_TENSORS
            and (weight.shape, weight.device) == (x.shape[-1:], x.device)
            and weight.dtype in KERNEL_FLOATS
        ):
            return Deferred(
                [_Part(module, x, getattr(module, self.eps_name), self.offset, torch.is_grad_enabled())], None
            )
        return module(x)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def identify_norm(module: Any) -> Norm | None:
    """Calls `module` with another weight, on rows of which some are small enough for eps to show."""
    if not isinstance(module, torch.nn.Module) or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    generator, size = torch.Generator().manual_seed(0), module.get_parameter("weight").numel()
    if size == 0:  # The weight is sharded, and empty rows would agree with any formula.
        return None
    for name, eps in vars(module).items():
        if "eps" in name and isinstance(eps, float) and eps >= 0:
            rows = torch.randn(7, size, generator=generator, device="cpu", dtype=torch.float32)
            weight, x = rows[0], torch.stack((rows[1:4] + 1, rows[4:] * (eps**0.5 or 1)))[None]
            stand_in = copy.copy(module)
            stand_in._parameters = module._parameters | {"weight": torch.nn.Parameter(weight)}
            normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
            try:
                result = type(module).forward(stand_in, x)
                for offset in (0, 1):
                    if torch.allclose(result, normed * (weight + offset), rtol=1e-5, atol=1e-6):
                        return Norm(type(module), name, offset)
            except Exception:  # A module of another kind may fail in any way.
                return None
    return None


class _Part(NamedTuple):
    module: Any
    x: Tensor
    eps: float
    offset: int
    with_grad: bool

    def weight(self) -> Tensor:
        return self.module.weight.float() + self.offset if self.offset else self.module.weight


class Deferred:
    """The norms of one tensor or, concatenated along `axis`, of several."""

    def __init__(self, parts: list[_Part], axis: int | None) -> None:
        self.parts, self.axis = parts, axis
        self.value: Tensor | None = None

    def transpose(self, first: int, second: int) -> Any:
        module, x, eps, offset, with_grad = self.parts[0]
        if not _is_single(self) or x.ndim - 1 in (first % x.ndim, second % x.ndim):
            return force(self).transpose(first, second)
        return Deferred([_Part(module, x.transpose(first, second), eps, offset, with_grad)], None)

    def like(self) -> Tensor:
        """A tensor with the shape, dtype and device of the input."""
        x = self.parts[0].x
        if self.axis is None:
            return x
        shape = list(x.shape)
        shape[self.axis] = sum([part.x.shape[self.axis] for part in self.parts])
        return x.new_empty(()).expand(shape)


def force(x: Any) -> Any:
    if not isinstance(x, Deferred):
        return x
    if x.value is None:
        # The first use may be under `no_grad`, as for a statistic, and the later ones share its result.
        with torch.set_grad_enabled(x.parts[0].with_grad):
            results = [part.module(part.x) for part in x.parts]
            x.value = results[0] if x.axis is None else torch.cat(results, x.axis)
    return x.value


def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    if all([_is_single(x) for x in tensors]):  # noqa: C419
        parts = [x.parts[0] for x in tensors]
        axis = dim - parts[0].x.ndim if dim >= 0 else dim
        kinds = [(part.x.shape[:axis], part.x.shape[axis + 1 :], part.x.dtype, part.x.device) for part in parts]
        if -parts[0].x.ndim <= axis < -1 and all([kind == kinds[0] for kind in kinds]):  # noqa: C419
            return Deferred(parts, axis)
    return torch.cat([force(x) for x in tensors], dim)


def _is_single(x: Any) -> bool:
    return isinstance(x, Deferred) and x.value is None and x.axis is None


class FusingRotation(Rotation):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        bound = self.roles.bind(arguments, keywords)
        results = None if bound is None else self._fuse(*bound)
        if results is None:
            return super().__call__(*[force(x) for x in arguments], **{name: force(x) for name, x in keywords.items()})
        if not torch.compiler.is_compiling():
            self.report.ran.add(self.layer)
            self.report.fused.add(self.layer)
        return results[0] if results[1] is None else results

    def _fuse(self, usage: Any, q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, ...] | None:
        if k is None:
            found = self.find(usage, q.like(), None, cos, sin) if isinstance(q, Deferred) and q.value is None else None
        else:
            together = _is_single(q) and _is_single(k) and q.parts[0].eps == k.parts[0].eps
            found = self.find(usage, q.like(), k.like(), cos, sin) if together else None
        if found is None:
            return None
        convention, layout = found[0].convention, found[1]
        if convention.deinterleaves or "last" in layout.span or q.axis not in (None, layout.token_axis):
            return None

        def run(q: _Part, k: _Part | None, *tables: Any) -> tuple[Any, ...]:
            q_in, k_in, cos, sin = operands(convention, layout, q.x, None if k is None else k.x, *tables)
            weights = (q.weight(), None if k is None else k.weight())
            options = ops.Options(convention.form.interleaved, q.eps, None, convention.form.per_pair)
            results = ops.norm_and_rotate((*swap_heads(layout.head_axis, q_in, k_in), *weights, cos, sin), options)
            return swap_heads(layout.head_axis, *results)

        if q.axis is None:
            return run(q.parts[0], None if k is None else k.parts[0], cos, sin)
        counts, axis = [part.x.shape[q.axis] for part in q.parts], layout.tables.index("t")
        cosines, sines = cos.split(counts, axis), [None] * len(counts) if sin is None else sin.split(counts, axis)
        return torch.cat([run(part, None, cosines[i], sines[i])[0] for i, part in enumerate(q.parts)], q.axis), None
