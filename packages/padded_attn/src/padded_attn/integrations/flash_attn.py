"""FlashAttention 2's functions, with its arguments: import them from here instead of from `flash_attn`.

`deterministic` asks for what the kernels do anyway, and they need no `max_seqlen`. Each function returns the output
or, with `return_attn_probs`, what FlashAttention does without dropout: also the log-sum-exp and an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, check_shape, check_tensor
from .._common.dispatch import needs_grad
from .._common.sharding import is_sharded
from ..api import packed_attention, padded_attention, paged_attention
from ._flash_conventions import as_flash_lse, as_softcap, as_window, hides_later_keys
from ._flash_kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`padded_attention` of `[B, S, H, D]` tensors. The log-sum-exp is `[B, HQ, Sq]`.

    `alibi_slopes` is `[HQ]` or `[B, HQ]`. Unless `causal` is set, it costs a float32 Sq x Sk matrix for each slope.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    bias, row_offset = (None, None) if alibi_slopes is None else _alibi(alibi_slopes, q, k, causal)
    if not return_attn_probs:
        return padded_attention(q, k, v, bias=bias, **options)
    out, lse = padded_attention(q, k, v, bias=bias, return_lse=True, **options)
    return _with_lse(out, lse if row_offset is None else lse + _beside(lse, row_offset))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`packed_attention` of `[T, H, D]` tensors. The log-sum-exp is `[HQ, Tq]`.

    With `block_table` it is `paged_attention`, and `k` and `v` are `[pages, P, H, D]`.
    """
    if alibi_slopes is not None:
        raise NotImplementedError("padded_attn takes alibi_slopes in flash_attn_func, but not for packed sequences")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    if block_table is not None:
        out, lse = _attend_to_pages(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, **options)
        return _with_lse(out, lse) if return_attn_probs else out
    if not return_attn_probs:
        return packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return _with_lse(*packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=True, **options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `qkv` `[B, S, 3, H, D]`."""
    q, k, v = _unstack("qkv", qkv, "B, S, 3, H, D", (None, None, 3, None, None))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `kv` `[B, Sk, 2, H, D]`."""
    k, v = _unstack("kv", kv, "B, Sk, 2, H, D", (None, None, 2, None, None))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of `qkv` `[T, 3, H, D]`."""
    q, k, v = _unstack("qkv", qkv, "T, 3, H, D", (None, 3, None, None))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of `kv` `[Tk, 2, H, D]`."""
    k, v = _unstack("kv", kv, "Tk, 2, H, D", (None, 2, None, None))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unstack(name: str, stacked: Tensor, axes: str, shape: tuple[int | None, ...]) -> tuple[Tensor, ...]:
    check_tensor(name, stacked)
    check_shape(name, stacked, axes, shape)
    return stacked.unbind(-3)


def _options(
    dropout_p: float, scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, probs: bool
) -> dict[str, Any]:
    if probs and dropout_p:
        raise NotImplementedError(
            "padded_attn never stores the dropout mask, so it takes return_attn_probs only with dropout_p=0"
        )
    window, cap = as_window(window_size), as_softcap(softcap)
    return {"dropout_p": dropout_p, "scale": scale, "causal": causal, "window": window, "softcap": cap}


def _attend_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    *,
    dropout_p: float,
    causal: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v), ("cu_seqlens_q", cu_seqlens_q)):
        check_tensor(name, x)
    if not hides_later_keys(causal, options["window"]):
        raise NotImplementedError("padded_attn's flash_attn_varlen_func takes block_table only with causal=True")
    if dropout_p:
        raise NotImplementedError("padded_attn's flash_attn_varlen_func takes block_table only with dropout_p=0")
    if needs_grad(q, k, v):
        raise NotImplementedError("padded_attn has no gradient with block_table; call it under torch.no_grad()")
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, q.device)
    check_shape("cu_seqlens_k", cu_seqlens_k, "sequences + 1", (cu_seqlens_q.numel(),))
    lengths = cu_seqlens_k.diff()
    return paged_attention(q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, return_lse=True, **options)


def _alibi(slopes: Tensor, q: Tensor, k: Tensor, causal: bool) -> tuple[Tensor, Tensor | None]:
    """The bias, and what it leaves out of each row's log-sum-exp."""
    check_shape("q", q, "B, Sq, HQ, K", (None, None, None, None))
    check_tensor("alibi_slopes", slopes, FLOATS, q.device)
    batch, queries, heads, keys = *q.shape[:3], k.shape[1]
    if slopes.shape != (heads,) and slopes.shape != (batch, heads):
        raise ValueError(f"alibi_slopes must be {[heads]} or {[batch, heads]}, got {list(slopes.shape)}")
    # As in FlashAttention, the slopes get no gradient.
    slopes = torch.atleast_2d(slopes.detach().to(torch.promote_types(q.dtype, torch.float32)))
    # Positions count back from the last token, where queries and keys align.
    rows, columns = (
        _beside(slopes, torch.arange(1 - count, 1, device=q.device, dtype=slopes.dtype)) for count in (queries, keys)
    )
    if causal:
        # No key follows its query, so the distance splits into the key's part and a constant that softmax cancels.
        return slopes[:, :, None, None] * columns, slopes[:, None, :] * -rows[:, None]
    return slopes[:, :, None, None] * -(rows[:, None] - columns).abs(), None


def _beside(other: Any, x: Tensor) -> Tensor:
    """`x`, replicated on `other`'s mesh if only that is a DTensor. PyTorch's operators refuse to mix the two kinds."""
    if is_sharded(x) or not is_sharded(other):
        return x
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(x, other.device_mesh)


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, as_flash_lse(lse), out.new_empty(0)
