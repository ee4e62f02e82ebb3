"""The axes over which DTensors may be sharded."""

from torch import Tensor

from .._common.sharding import Axes, leading_axes


def attention_axes(q: Tensor, mask: Tensor | None) -> Axes:
    rows = f"{leading_axes(q.ndim - 4)} rows"
    full = f"{rows} heads _ _"
    of_mask = full if mask is None or mask.ndim == q.ndim else f"{rows} _"
    return Axes("pair_bias_attention", {"q": full, "k": full, "v": full, "bias": full, "mask": of_mask}, (full,))
