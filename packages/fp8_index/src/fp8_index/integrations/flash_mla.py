"""FlashMLA's sparse functions, on `sparse_attention`. FlashMLA itself is never imported.

Sizes, strides and bad indices are as for `sparse_attention`, so heads need no padding. A query without keys has a
log-sum-exp of `-inf`. The functions that attend take `backend`, as it does.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._cache.checks import check_writable
from .._common.arguments import FLOATS, INDICES, check_shape, check_tensor
from .._common.dispatch import Backend
from .._sparse.cache_format import ROW_BYTES
from ..api_sparse import sparse_attention

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


@dataclass
class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. Our kernel needs none, so one serves every call."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*_sizes: Any, **_named_sizes: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, whatever the sizes, as in FlashMLA."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(cache_seqlens: Tensor, *_sizes: Any, **_named_sizes: Any) -> tuple[Tensor, Tensor]:
    """A schedule as tensors, for SGLang to slice and copy: int32 zeros, `[1, 8]` and `[B + 1]`. Not for FlashMLA."""
    check_tensor("cache_seqlens", cache_seqlens, INDICES)
    check_shape("cache_seqlens", cache_seqlens, "B", (None,))
    splits = cache_seqlens.new_zeros(cache_seqlens.shape[0] + 1, dtype=torch.int32)
    return splits.new_zeros((1, 8)), splits


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_log2_lse: bool | None = None,
    use_legacy: bool = True,
    backend: Backend = None,
) -> tuple[Tensor, None, Tensor]:
    """Sparse attention for a prefill.

    Args:
        q: `[M, H, W]`.
        kv: `[N, 1, W]`.
        indices: `[M, 1, k]`.
        sm_scale, d_v: `scale` and `value_size`.
        attn_sink: `[H]`. As in FlashMLA, it is in the softmax's denominator, but not in the log-sum-exp.
        topk_length: `[M]`: only so many of each query's indices count.
        out: `[M, H, d_v]` in q's dtype, to receive a copy of the result.
        return_log2_lse: Whether the log-sum-exp is in base 2, rather than natural.
        use_legacy: SGLang's choice between two builds of FlashMLA, which compute the same here.

    Returns:
        The result, `None` in place of FlashMLA's largest logits, and the log-sum-exp, float32 `[M, H]`.
    """
    check_tensor("q", q)
    check_shape("q", q, "M, H, W", (None, None, None))
    check_tensor("kv", kv)
    check_shape("kv", kv, "N, 1, W", (None, 1, None))
    check_tensor("indices", indices, INDICES, q.device)
    check_shape("indices", indices, "M, 1, k", (q.shape[0], 1, None))
    result, lse = _attend(q, kv, _shortened(indices, topk_length), sm_scale, d_v, attn_sink, out, backend)
    return result, None, lse * math.log2(math.e) if return_log2_lse else lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    kv_format: str | None = None,
    descale_q: None = None,
    descale_k: None = None,
    use_legacy: bool = True,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]:
    """Sparse attention for decoding. Dense attention, and the caches of DeepSeek-V4 and in FP4, are refused.

    Args:
        q: `[B, Q, H, W]`.
        k_cache: `[pages, P, 1, W]` in q's dtype, or with `is_fp8_kvcache`, `[pages, P, 1, 656]` in any type of a byte.
        block_table, cache_seqlens: Not read, as in FlashMLA, since the indices count the rows of the whole pool.
        tile_scheduler_metadata, num_splits: Not read, since the kernel schedules itself.
        head_dim_v, softmax_scale: `value_size` and `scale`. The default scale is `W ** -0.5`.
        indices: `[B, Q, k]`.
        topk_length: `[B]`: only so many indices count, for each of a request's queries.
        attn_sink, out, use_legacy: As for `flash_mla_sparse_fwd`.
        kv_format: SGLang's name for the cache's layout: "V32" or `None`.

    Returns:
        The result, `[B, Q, H, head_dim_v]`, and the natural log-sum-exp, float32 `[B, H, Q]`.
    """
    if indices is None:
        raise NotImplementedError("indices must be given: FlashMLA's dense attention is not supported")
    _refuse(
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
        enable_batch_invariant=enable_batch_invariant or None,
        descale_q=descale_q,
        descale_k=descale_k,
    )
    if kv_format not in (None, "V32"):
        raise NotImplementedError(f"kv_format must be 'V32' or None, got {kv_format!r}")
    if causal:
        raise ValueError("causal must be False, since the indices say which keys a query sees")
    check_tensor("q", q)
    check_shape("q", q, "B, Q, H, W", (None, None, None, None))
    check_tensor(f"k_cache, with is_fp8_kvcache={is_fp8_kvcache},", k_cache, _BYTES if is_fp8_kvcache else FLOATS)
    check_shape("k_cache", k_cache, "pages, P, 1, W", (None, None, 1, None))
    if is_fp8_kvcache:
        if k_cache.shape[3] != ROW_BYTES:
            raise NotImplementedError(
                f"k_cache must have {ROW_BYTES} bytes for each token, got {k_cache.shape[3]}: "
                "FP4 caches and those of DeepSeek-V4 are not supported"
            )
        k_cache = k_cache.view(torch.uint8)
    check_tensor("indices", indices, INDICES, q.device)
    check_shape("indices", indices, "B, Q, k", (q.shape[0], q.shape[1], None))
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    result, lse = _attend(q, k_cache, _shortened(indices, topk_length), scale, head_dim_v, attn_sink, out, backend)
    return result, lse.transpose(1, 2).contiguous()


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported, and must keep its default")


def _shortened(indices: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return indices
    check_tensor("topk_length", lengths, INDICES, indices.device)
    check_shape("topk_length", lengths, "len(q)", (indices.shape[0],))
    return indices.where(torch.arange(indices.shape[2], device=indices.device) < lengths[:, None, None], -1)


def _attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    value_size: int,
    sinks: Tensor | None,
    out: Tensor | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """The results keep q's leading axes."""
    shape = (*q.shape[:-1], value_size)
    if sinks is not None:
        check_tensor("attn_sink", sinks, FLOATS, q.device)
        check_shape("attn_sink", sinks, "H", (q.shape[-2],))
    if out is not None:
        check_tensor("out", out, (q.dtype,), q.device)
        check_shape("out", out, "..., H, value size", shape)
        check_writable("out", out)
    result, lse = sparse_attention(
        q.flatten(0, -3), kv, indices.flatten(0, 1), scale, value_size=value_size, return_lse=True, backend=backend
    )
    if sinks is not None:
        # The kernel's own sinks would enter the log-sum-exp, and a large one could not be taken out again.
        share = (lse - sinks).sigmoid().where(lse > -torch.inf, 0)
        result = (result * share[..., None]).to(result.dtype)
    result = result.view(shape)
    return result if out is None else out.copy_(result), lse.view(shape[:-1])
