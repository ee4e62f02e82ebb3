"""Refusals of `sparse_attention` and `attention_target`, and their messages."""

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, check_flag, check_int, check_number, check_shape, check_tensor
from .cache_format import LATENT_SIZE, ROTARY_SIZE, ROW_BYTES

HALVES = (torch.float16, torch.bfloat16)
_LARGEST_VALUE_SIZE = 512
_LARGEST_REST = 64


def check_attention(
    q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor | None, scale: float, value_size: int, return_lse: bool
) -> None:
    _check_selection(q, kv, indices, scale)
    check_int("value_size", value_size, 1)
    if value_size > q.shape[2]:
        raise ValueError(f"value_size must be at most q's last axis, {q.shape[2]}, got {value_size}")
    if kv.dtype == torch.uint8 and value_size != LATENT_SIZE:
        raise ValueError(f"value_size must be {LATENT_SIZE} for an FP8 cache, got {value_size}")
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q.device)
        check_shape("sinks", sinks, "H", (q.shape[1],))
    check_flag("return_lse", return_lse)


def check_target(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor, scale: float) -> None:
    _check_selection(q, kv, indices, scale)
    check_tensor("lse", lse, (torch.float32, torch.float64), q.device)
    check_shape("lse", lse, "M, H", (q.shape[0], q.shape[1]))


def check_kernel_limits(q: Tensor, value_size: int) -> None:
    check_tensor("q", q, HALVES)
    if value_size > _LARGEST_VALUE_SIZE or q.shape[2] - value_size > _LARGEST_REST:
        raise ValueError(
            f"value_size must be at most {_LARGEST_VALUE_SIZE}, and q's last axis at most {_LARGEST_REST} longer,"
            f" got {value_size} and {q.shape[2]}"
        )


def _check_selection(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> None:
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "M, H, W", (None, None, None))
    check_int("the last axis of q", q.shape[2], 1)
    check_tensor("kv", kv, (q.dtype, torch.uint8), q.device)
    width = ROW_BYTES if kv.dtype == torch.uint8 else q.shape[2]
    if not 2 <= kv.ndim <= 4 or kv.shape[-1] != width or (kv.ndim == 4 and kv.shape[2] != 1):
        raise ValueError(
            f"kv must have shape [N, {width}], [pages, P, {width}] or [pages, P, 1, {width}], got {list(kv.shape)}"
        )
    if kv.dtype == torch.uint8:
        check_shape("q, for an FP8 cache,", q, "M, H, W", (None, None, LATENT_SIZE + ROTARY_SIZE))
    check_tensor("indices", indices, INDICES, q.device)
    check_shape("indices", indices, "M, k", (q.shape[0], None))
    check_number("scale", scale)
