"""Refusals and their messages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.arguments import FLOATS, check_number, check_shape, check_tensor
from .._softmax.checks import MASK_DTYPES
from .inputs import Inputs, has_pairs_for_each_row

LARGEST_HEAD_SIZE = 128


def check_attention(inputs: Inputs, scale: float | None) -> None:
    q, k, v, pair_bias, mask_bias, mask = inputs
    check_tensor("q", q, FLOATS)
    if q.ndim < 4:
        raise ValueError(f"q must have shape [..., R, H, Q, D], got {list(q.shape)}")
    *leading, rows, heads, queries, size = q.shape
    if not 1 <= size <= LARGEST_HEAD_SIZE:
        raise ValueError(f"q's head size must be from 1 to {LARGEST_HEAD_SIZE}, got {size}")
    check_tensor("k", k, (q.dtype,), q.device)
    check_shape("k", k, "..., R, H, K, D", (*leading, rows, heads, None, size))
    check_tensor("v", v, (q.dtype,), q.device)
    check_shape("v", v, "..., R, H, K, D", tuple(k.shape))
    if scale is not None:
        check_number("scale", scale)
    keys = k.shape[-2]
    if pair_bias is not None:
        check_tensor("bias", pair_bias, FLOATS, q.device)
        _check_broadcasts("the pair bias in bias", pair_bias, "..., 1, H, Q, K", (*leading, 1, heads, queries, keys))
    if mask_bias is not None:
        if has_pairs_for_each_row(mask_bias):
            raise ValueError(
                f"bias must be shared by q's {rows} rows, got {list(mask_bias.shape)}; "
                "if each has its own, call unsqueeze(-4) on q, k, v and bias"
            )
        check_tensor("bias", mask_bias, FLOATS, q.device)
        _check_broadcasts("the mask bias in bias", mask_bias, "..., R, 1, 1, K", (*leading, rows, 1, 1, keys))
        if mask_bias.requires_grad and torch.is_grad_enabled():
            raise ValueError("the mask bias in bias gets no gradient, but requires one; detach it")
    if mask is not None:
        check_tensor("mask", mask, MASK_DTYPES, q.device)
        if mask.ndim == q.ndim:
            _check_broadcasts("mask", mask, "..., R, 1, 1, K", (*leading, rows, 1, 1, keys))
        elif mask.ndim == q.ndim - 2:
            _check_broadcasts("mask", mask, "..., R, K", (*leading, rows, keys))
        else:
            raise ValueError(
                f"mask must have shape [..., R, K] = {[*leading, rows, keys]} or [..., R, 1, 1, K] = "
                f"{[*leading, rows, 1, 1, keys]}, where any axis may be 1, got {list(mask.shape)}"
            )


def _check_broadcasts(name: str, tensor: Tensor, axes: str, full: Sequence[int]) -> None:
    fits = tensor.ndim <= len(full)
    for size, wanted in zip(tensor.shape[::-1], full[::-1], strict=False):
        fits = fits and (size == 1 or size == wanted)
    if not fits:
        raise ValueError(f"{name} must broadcast to [{axes}] = {list(full)}, got {list(tensor.shape)}")
