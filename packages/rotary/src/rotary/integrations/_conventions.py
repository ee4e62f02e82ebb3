"""What other libraries' rotation functions compute, and how each is made from the kernel's rotation."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._rotate.form import Form
from .._rotate.ops import Options


class Convention(NamedTuple):
    """The arithmetic."""

    form: Form
    columns: Literal["all", "first half", "alternate", "complex"]
    """Which columns of the tables count. "alternate" is the even ones of cos, and the odd ones of sin."""
    promotes: bool
    """The results take the tables' dtype where that is wider."""
    deinterleaves: bool
    """The even features are moved in front of the odd ones before the rotation, and stay there."""
    backwards: bool
    """The sines are negated."""

    @property
    def features_per_column(self) -> int:
        return 2 if self.form.per_pair and self.columns in ("all", "complex") else 1

    def describe(self) -> str:
        pairing = "adjacent features" if self.form.interleaved else "halves"
        action = "de-interleaves, then pairs" if self.deinterleaves else "pairs"
        angle = "a complex number" if self.columns == "complex" else "an angle"
        turn = ", turning backwards" if self.backwards else ""
        return f"{action} {pairing}, with {angle} per {'pair' if self.form.per_pair else 'feature'}{turn}"


class Layout(NamedTuple):
    """The shapes. Axes are the batch, the heads, the tokens and the features: b, h, t and d."""

    states: str
    tables: str
    span: Literal["whole", "first features", "last features", "last tokens"] = "whole"
    """What rotates, if the tables are too small for the states."""

    @property
    def head_axis(self) -> int:
        return self.states.index("h") - len(self.states)

    @property
    def token_axis(self) -> int:
        return self.states.index("t") - len(self.states)


def operands(convention: Convention, layout: Layout, *tensors: Any) -> tuple[Any, ...]:
    """Takes a function's q, k, cos and sin, and returns the kernel's. Those that need no change are returned as is."""
    q, k, cos, sin = tensors
    if convention.columns == "complex":
        cos, sin = torch.view_as_real(cos.resolve_conj()).unbind(-1)
    elif convention.columns == "first half":
        cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
    elif convention.columns == "alternate":
        cos, sin = cos[..., 0::2], sin[..., 1::2]
    if layout.tables == "b1td":
        cos, sin = cos.squeeze(1), sin.squeeze(1)

    def state(x: Tensor) -> Tensor:
        if convention.promotes and x.dtype != cos.dtype:
            x = x.to(cos.dtype)
        if convention.deinterleaves:
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        # The results take the inputs' layout, and SDPA's fused kernels refuse strided features.
        return x if x.stride(-1) == 1 else x.contiguous()

    return state(q), None if k is None else state(k), cos, -sin if convention.backwards else sin


def options_for(convention: Convention, layout: Layout, q: Tensor, cos: Tensor) -> Options:
    """Takes the kernel's operands."""
    interleaved, per_pair, round_once = convention.form
    offset = q.shape[-1] - cos.shape[-1] * (2 if per_pair else 1) if layout.span == "last features" else 0
    return Options(interleaved, per_pair, None, False, layout.head_axis, round_once, False, offset)


def compute(rotate: Callable[..., Any], convention: Convention, layout: Layout, *tensors: Any) -> tuple[Any, ...]:
    """The results for a function's q, k, cos and sin. `rotate` is `ops.rotate`, or the same in PyTorch."""
    q, k, cos, sin = operands(convention, layout, *tensors[:4])
    options = options_for(convention, layout, q, cos)
    if layout.span != "last tokens":
        return rotate((q, k, cos, sin, None), options)
    axis, count = layout.token_axis, tensors[2].shape[layout.tables.index("t")]
    kept, turned = zip(*[(x, x) if x is None else x.split([x.shape[axis] - count, count], axis) for x in (q, k)])  # noqa: B905
    results = rotate((*turned, cos, sin, None), options)
    return tuple([x if x is None else torch.cat((x, y), axis) for x, y in zip(kept, results)])  # noqa: B905
