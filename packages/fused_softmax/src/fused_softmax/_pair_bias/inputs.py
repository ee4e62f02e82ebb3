"""The tensors of a call, in the order of the operators' schemas, and how the forms of `bias` and `mask` are read."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._common.dispatch import needs_grad

HIDING_MASK_BIAS = -1e8
"""A mask bias at or below this hides. In float32 it would swallow the logits, as OpenFold's -1e9 is meant to."""


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor | None
    mask_bias: Tensor | None
    mask: Tensor | None


def sort_biases(bias: Tensor | Sequence[Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    """The pair bias and the mask bias. Of two that could both be either, the mask bias is first, as in OpenFold.

    One alone that could be either is the mask bias of a single row, unless a derivative is wanted.
    """
    if bias is None:
        return None, None
    if isinstance(bias, Tensor):
        is_pair_bias = not _has(bias, 4) and (_has_pairs(bias) or bias.requires_grad or needs_grad(bias))
        return (bias, None) if is_pair_bias else (None, bias)
    if not isinstance(bias, Sequence) or not all([isinstance(each, Tensor) for each in bias]):  # noqa: C419
        raise TypeError(f"bias must be a tensor or a sequence of tensors, got {bias!r:.80}")
    if len(bias) > 2:
        raise ValueError(f"bias must hold at most a mask bias and a pair bias, got {len(bias)} tensors")
    if len(bias) < 2:
        return sort_biases(bias[0] if bias else None)
    first, second = bias
    return (first, second) if _has_pairs(first) or _has(second, 4) else (second, first)


def has_pairs_for_each_row(bias: Tensor) -> bool:
    return _has(bias, 4) and _has_pairs(bias)


def _has_pairs(bias: Tensor) -> bool:
    return _has(bias, 2) or _has(bias, 3)


def _has(bias: Tensor, axis_from_end: int) -> bool:
    return bias.ndim >= axis_from_end and bias.shape[-axis_from_end] != 1


def mask_of_rows(mask: Tensor, q: Tensor) -> Tensor:
    """A view `[..., R, 1, 1, K]`."""
    return mask if mask.ndim == q.ndim else mask[..., None, None, :]
