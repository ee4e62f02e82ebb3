"""Refusals and their messages."""

import torch
from torch import Tensor

from .._common.arguments import check_flag, check_shape, check_tensor
from .._common.attention.heads import check_heads
from .ops import Options

MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, options: Options
) -> None:
    check_heads(q, k, v, options.scale)
    check_flag("causal", options.causal)
    check_flag("return_lse", options.return_lse)
    if query_mask is not None:
        _check_mask_type("query_mask", query_mask, q.device)
        check_shape("query_mask", query_mask, "B, Sq", (q.shape[0], q.shape[1]))
    if key_mask is not None:
        _check_mask_type("key_mask", key_mask, q.device)
        if key_mask.ndim == 4:
            check_shape("key_mask", key_mask, "B, 1, 1, Sk", (q.shape[0], 1, 1, k.shape[1]))
        else:
            check_shape("key_mask", key_mask, "B, Sk", (q.shape[0], k.shape[1]))


def _check_mask_type(name: str, mask: Tensor, device: torch.device) -> None:
    if isinstance(mask, Tensor) and mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool or integer, true for a real token, got {mask.dtype}; "
            "for an additive mask of 0 and -inf, pass `mask == 0`"
        )
    check_tensor(name, mask, MASK_DTYPES, device)
