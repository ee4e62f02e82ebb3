"""`sparse_attention` and `attention_target` in plain PyTorch. They hold every selected key of every query."""

from typing import Literal, overload

import torch
from torch import Tensor

from .._common.attention.heads import autocast, without_autocast
from .cache_format import GROUP_SIZE, ROTARY_OFFSET, SCALES_OFFSET
from .checks import check_attention, check_target


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `sparse_attention` in the package."""
    q, kv = autocast(q, kv)
    check_attention(q, kv, indices, sinks, scale, value_size, return_lse)
    with without_autocast(q.device):
        logits, keys = _logits_and_keys(q, kv, indices, scale)
        last = logits.new_full((1,), -torch.inf) if sinks is None else sinks.to(logits.dtype)
        logits = torch.cat([logits, last[:, None].expand(*q.shape[:2], 1)], 2)
        empty = logits.isneginf().all(2, keepdim=True)
        logits = logits.masked_fill(empty, 0)  # Otherwise its gradient would be NaN.
        out = (logits.softmax(2)[..., :-1] @ keys[..., :value_size]).masked_fill(empty, 0).to(q.dtype)
    return (out, logits.logsumexp(2).masked_fill(empty[..., 0], -torch.inf)) if return_lse else out


def attention_target(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor, scale: float) -> Tensor:
    """See `attention_target` in the package."""
    q, kv = autocast(q, kv)
    check_target(q, kv, indices, lse, scale)
    with without_autocast(q.device):
        logits = _logits_and_keys(q.detach(), kv.detach(), indices, scale)[0]
    return (logits - lse.detach().to(logits.dtype)[..., None]).exp().masked_fill(logits.isneginf(), 0).sum(1)


def select_rows(pool: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `[N, W]`, with zeros for an index outside it, and which indices lie inside."""
    live = (indices >= 0) & (indices < pool.shape[0])
    return torch.nn.functional.pad(pool, (0, 0, 0, 1))[indices.where(live, -1)], live


def _logits_and_keys(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    exact, pool = torch.promote_types(q.dtype, torch.float32), kv.flatten(0, -2)
    # A float pool is widened first, so that its gradient is summed before it is rounded.
    keys, live = select_rows(pool.to(exact) if pool.is_floating_point() else pool, indices)
    if keys.dtype == torch.uint8:
        keys = _dequantized(keys, exact)
    return (scale * (q.to(exact) @ keys.mT)).masked_fill(~live[:, None], -torch.inf), keys


def _dequantized(rows: Tensor, dtype: torch.dtype) -> Tensor:
    parts = rows[..., :SCALES_OFFSET], rows[..., SCALES_OFFSET:ROTARY_OFFSET], rows[..., ROTARY_OFFSET:]
    stored = torch.float8_e4m3fn, torch.float32, torch.bfloat16
    values, scales, rotary = (part.view(each).to(dtype) for part, each in zip(parts, stored, strict=True))
    return torch.cat([values * scales.repeat_interleave(GROUP_SIZE, -1), rotary], -1)
