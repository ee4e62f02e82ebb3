"""Translates the arguments of `scaled_dot_product_attention`, which all three hosts use. Tensors are `[B, S, H, D]`."""

import torch
from torch import Tensor

from .._common.arguments import check_tensor


def as_mask_or_bias(name: str, mask: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The `key_mask` `[B, Sk]` or else the 4-D `bias` for a mask that is `[B, Sk]` or broadcasts to `[B, H, Sq, Sk]`.

    A key mask is the faster, but only shapes, strides and the dtype decide, since reading the values would stall the
    host in every layer.
    """
    if mask is None:
        return None, None
    check_tensor(name, mask, device=q.device)
    batch, queries, heads, keys = *q.shape[:3], k.shape[1]
    full = (batch, heads, queries, keys)
    if mask.shape == (batch, keys):
        mask = mask[:, None, None]
    if mask.ndim > 4 or any(
        size != 1 and size != wanted for size, wanted in zip(mask.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(f"{name} must be {[batch, keys]} or broadcast to {list(full)}, got {list(mask.shape)}")
    mask = mask[(None,) * (4 - mask.ndim)]
    if mask.is_floating_point():
        return None, mask
    for axis in range(3):
        if mask.shape[axis] > 1 and mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    if mask.shape[1] == 1 and mask.shape[2] == 1:
        return mask[:, 0, 0].expand(batch, keys), None
    return None, mask.bool()


def combine_biases(first: Tensor | None, second: Tensor) -> Tensor:
    """One bias with the effect of both. Each is additive, or bool and true for visible."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -torch.inf)
    return first.where(second, -torch.inf) if second.dtype == torch.bool else first + second


def align_first_tokens(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drop the keys that no query sees under `is_causal`, which aligns the first tokens and not the last."""
    queries, keys = q.shape[1], k.shape[1]
    if queries > keys:
        raise NotImplementedError(
            f"padded_attn takes is_causal with no more queries than keys, got {queries} and {keys}"
        )
    if queries == keys:
        return k, v, mask
    return k[:, :queries], v[:, :queries], None if mask is None else mask[:, :queries]
