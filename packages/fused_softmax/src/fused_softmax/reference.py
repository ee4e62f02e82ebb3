"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _checks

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
    mask, biases = _checks.checked_operands(input, mask, bias, scale, out, for_kernel=False)
    logits = input * scale
    for term in biases:
        logits = logits + term
    if mask is None:
        weights = logits.softmax(-1)
    else:
        hidden = mask == 0
        hidden_row = hidden.all(-1, keepdim=True)
        weights = logits.masked_fill(hidden, -torch.inf).masked_fill(hidden_row, 0.0).softmax(-1)
        # A NaN elsewhere in the row would otherwise spread to the hidden positions.
        weights = weights.masked_fill(hidden & ~hidden_row, 0.0)
    return weights.to(input.dtype) if out is None else out.copy_(weights)
