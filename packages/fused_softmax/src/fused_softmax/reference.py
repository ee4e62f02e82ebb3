"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._common.attention.heads import autocast, resolve_scale, without_autocast
from ._pair_bias.checks import check_attention
from ._pair_bias.inputs import HIDING_MASK_BIAS, Inputs, mask_of_rows, sort_biases
from ._softmax import checks
from ._softmax.broadcasting import bias_view, mask_view

__all__ = ["fused_softmax", "pair_bias_attention"]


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


def pair_bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    """See `pair_bias_attention` in the package. This one holds the logits."""
    q, k, v = autocast(q, k, v)
    pair_bias, mask_bias = sort_biases(bias)
    check_attention(Inputs(q, k, v, pair_bias, mask_bias, mask), scale)
    exact = torch.promote_types(q.dtype, torch.float32)
    real = q.new_ones((*q.shape[:-3], 1, 1, k.shape[-2]), dtype=torch.bool)
    if mask is not None:
        real = real & (mask_of_rows(mask, q) != 0)
    if mask_bias is not None:
        mask_bias = mask_bias.detach().to(exact)
        real = real & ~(mask_bias <= HIDING_MASK_BIAS)
        # This changes no weight, and keeps a large mask bias from rounding the logits.
        largest = torch.nn.functional.pad(mask_bias.where(real, -torch.inf), (0, 1), value=HIDING_MASK_BIAS)
        mask_bias = mask_bias - largest.amax(-1, keepdim=True)
    has_keys, biases = real.any(-1, keepdim=True), [x.to(exact) for x in (mask_bias, pair_bias) if x is not None]
    # Tokens that take no part may hold NaN, which a weight of zero would not remove.
    queries, keys, values = q.where(has_keys, 0), k.where(real.mT, 0), v.where(real.mT | ~has_keys, 0)
    with without_autocast(q.device):
        weights = fused_softmax(queries.to(exact) @ keys.to(exact).mT, real, biases, scale=resolve_scale(scale, q))
        result = (weights @ values.to(exact)).to(q.dtype)
    return torch.zeros_like(q) + result  # A sum is laid out as its first term is.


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
