"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._softmax import checks
from ._softmax.broadcasting import bias_view, mask_view

__all__ = ["fused_softmax"]


def fused_softmax(
    input: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    *,
    scale: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """See `fused_softmax` in the package."""
    checks.check_arguments(input, mask, bias, scale, out, for_kernel=False)
    biases = () if bias is None else (bias,) if isinstance(bias, Tensor) else bias
    # PyTorch would ignore the dtype of a bias that has no axes.
    logits = _logits(input, [bias_view(each, input.ndim) for each in biases], scale)
    if mask is None:
        weights = logits.softmax(-1)
    else:
        hidden = mask_view(mask, input.ndim) == 0
        hidden_row = hidden.all(-1, keepdim=True)
        weights = logits.masked_fill(hidden, -torch.inf).masked_fill(hidden_row, 0.0).softmax(-1)
        # A NaN elsewhere in the row would otherwise spread to the hidden positions.
        weights = weights.masked_fill(hidden & ~hidden_row, 0.0)
    return weights.to(input.dtype) if out is None else out.copy_(weights)


def _logits(input: Tensor, biases: list[Tensor], scale: float) -> Tensor:
    """Eager PyTorch's `input * scale + biases`, except that what would overflow float16 stays in float32."""
    dtype, logits = input.dtype, input.float() if input.dtype == torch.float16 else input
    logits = _rounded(logits * scale, dtype)
    for bias in biases:
        dtype = torch.promote_types(dtype, bias.dtype)
        logits = _rounded(logits + bias, dtype)
    return logits


def _rounded(logits: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = logits.to(dtype)
    return logits.where(rounded.isinf(), rounded) if dtype == torch.float16 else rounded
