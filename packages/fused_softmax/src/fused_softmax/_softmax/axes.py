"""The axes over which DTensors may be sharded."""

from torch import Tensor

from .._common.sharding import Axes, leading_axes


def softmax_axes(input: Tensor, mask: Tensor | None) -> Axes:
    rows = f"{leading_axes(input.ndim - 1)} _"
    of_mask = rows if mask is None else f"{leading_axes(mask.ndim - 1)} _"
    return Axes("fused_softmax", {"input": rows, "mask": of_mask, "bias": rows, "out": rows}, (rows,), ("out",))
