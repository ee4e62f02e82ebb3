"""Refusals and their messages."""

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, KERNEL_FLOATS, check_flag, check_int, check_shape, check_tensor

_MOST_HEADS = 128
_HEAD_SIZES = (32, 64, 128, 256)
_PAGE_SIZES = (16, 32, 64, 128, 256)
# The kernels count columns in int32, and round them up to whole tiles.
_MOST_COLUMNS = 1 << 30
# A row is quantised in registers.
_LONGEST_QUANTIZED_ROW = 16384


def check_scoring(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    max_q_seqlen: int | None,
    max_k_seqlen: int | None,
    causal: bool,
    raw_k_seqlens: Tensor | None,
    compress_ratio: int,
    return_row_k_seqlens: bool,
    trim_causal_tail: bool,
) -> None:
    _check_queries_and_cache(q, q_s, k_cache, k_s_cache)
    _check_batch(cu_seqlen_q, k_seqlens, block_offset, q.device)
    _check_visibility(causal, raw_k_seqlens, compress_ratio, k_seqlens)
    if max_q_seqlen is not None:
        check_int("max_q_seqlen", max_q_seqlen, 0)
    if max_k_seqlen is not None:
        check_int("max_k_seqlen", max_k_seqlen, 0)
    check_flag("return_row_k_seqlens", return_row_k_seqlens)
    check_flag("trim_causal_tail", trim_causal_tail)


def check_kernel_limits(q: Tensor, q_s: Tensor, k_cache: Tensor, k_s_cache: Tensor, width: int) -> None:
    check_scorer_limits(q, q_s, k_cache, k_s_cache)
    if not any(k_cache.shape[1] == size for size in _PAGE_SIZES):
        raise ValueError(f"k_cache must have a page size in {_PAGE_SIZES}, got {k_cache.shape[1]}")
    check_at_most_columns("max_k_seqlen", width)


def check_at_most_columns(name: str, count: int) -> None:
    if count > _MOST_COLUMNS:
        raise ValueError(f"{name} must be at most {_MOST_COLUMNS}, got {count}")


def check_scorer_limits(q: Tensor, q_s: Tensor, k_cache: Tensor, k_s_cache: Tensor) -> None:
    """The limits that hold with or without pages."""
    check_tensor("q", q, (torch.float8_e4m3fn,))
    check_tensor("q_s", q_s, (torch.float32,))
    _, heads, head_size = q.shape
    if not 1 <= heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    if not any(head_size == size for size in _HEAD_SIZES):
        raise ValueError(f"q must have a head size in {_HEAD_SIZES}, got {head_size}")
    requires_grad = q.requires_grad or q_s.requires_grad or k_cache.requires_grad or k_s_cache.requires_grad
    if requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "q, q_s, k_cache and k_s_cache must not require a gradient, since the kernel computes none; "
            "detach them, call under torch.no_grad() or pass backend='reference'"
        )


def score_width(max_k_seqlen: int | None, k_cache: Tensor, block_offset: Tensor) -> int:
    return block_offset.shape[1] * k_cache.shape[1] if max_k_seqlen is None else max_k_seqlen


def check_topk(scores: Tensor, k: int, lengths: Tensor | None, out: Tensor | None) -> None:
    check_tensor("scores", scores, FLOATS)
    check_shape("scores", scores, "M, N", (None, None))
    check_int("k", k, 0)
    if lengths is not None:
        check_tensor("lengths", lengths, INDICES, scores.device)
        check_shape("lengths", lengths, "M", (scores.shape[0],))
    if out is not None:
        check_tensor("out", out, (torch.int32,), scores.device)
        check_shape("out", out, "M, k", (scores.shape[0], k))
        _check_writable("out", out)


def check_topk_limits(scores: Tensor, k: int) -> None:
    check_tensor("scores", scores, KERNEL_FLOATS)
    check_at_most_columns("the width of scores", scores.shape[1])
    check_at_most_columns("k", k)


def check_selection(k: int, workspace_bytes: int, skip_short_rows: bool) -> None:
    check_int("k", k, 0)
    check_int("workspace_bytes", workspace_bytes, 1)
    check_flag("skip_short_rows", skip_short_rows)


def check_workspace(workspace_bytes: int, row_bytes: int) -> None:
    if workspace_bytes < row_bytes:
        raise ValueError(
            f"workspace_bytes must be at least {row_bytes}, for one row of max_k_seqlen scores and its partial "
            f"results, got {workspace_bytes}"
        )


def check_quantize(x: Tensor, ue8m0: bool) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., D] with D at least 1, got {list(x.shape)}")
    check_flag("ue8m0", ue8m0)


def check_write_cache(k: Tensor, k_cache: Tensor, k_s_cache: Tensor, slot_mapping: Tensor, ue8m0: bool) -> None:
    check_tensor("k", k, FLOATS)
    check_shape("k", k, "T, D", (None, None))
    tokens, head_size = k.shape
    check_int("the head size of k", head_size, 1)
    check_tensor("k_cache", k_cache, (torch.float8_e4m3fn,), k.device)
    check_shape("k_cache", k_cache, "pages, P, D", (None, None, head_size))
    _check_writable("k_cache", k_cache)
    check_tensor("k_s_cache", k_s_cache, (torch.float32,), k.device)
    check_shape("k_s_cache", k_s_cache, "pages, P", (k_cache.shape[0], k_cache.shape[1]))
    _check_writable("k_s_cache", k_s_cache)
    check_tensor("slot_mapping", slot_mapping, INDICES, k.device)
    check_shape("slot_mapping", slot_mapping, "T", (tokens,))
    check_flag("ue8m0", ue8m0)


def check_quantizer_limits(name: str, x: Tensor) -> None:
    check_tensor(name, x, KERNEL_FLOATS)
    if x.shape[-1] > _LONGEST_QUANTIZED_ROW:
        raise ValueError(f"{name} must have a last axis of at most {_LONGEST_QUANTIZED_ROW}, got {x.shape[-1]}")


def check_packed_cache(cache: Tensor) -> None:
    check_tensor("cache", cache, (torch.uint8,))
    check_shape("cache", cache, "pages, P, 1, D + 4", (None, None, 1, None))
    slot_bytes = cache.shape[3]
    if slot_bytes <= 4 or slot_bytes % 4:
        raise ValueError(f"cache must have a last axis of D + 4, with D a positive multiple of 4, got {slot_bytes}")
    # The compiler cannot trace a storage offset, and refuses a misaligned one itself.
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()
    if not cache[:1].is_contiguous() or cache.stride(0) % 4 or offset % 4:
        raise ValueError(
            "cache must have contiguous pages that start at multiples of 4 bytes, "
            f"got strides {list(cache.stride())} and offset {offset}"
        )


def _check_writable(name: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size > 1 and stride == 0 and tensor.numel() > 0:
            raise ValueError(f"{name} must not be expanded, since it is written; got strides {list(tensor.stride())}")


def _check_queries_and_cache(q: Tensor, q_s: Tensor, k_cache: Tensor, k_s_cache: Tensor) -> None:
    check_tensor("q", q, (torch.float8_e4m3fn, *FLOATS))
    check_shape("q", q, "M, H, D", (None, None, None))
    device = q.device
    rows, heads, head_size = q.shape
    check_tensor("q_s", q_s, (torch.float32, torch.float64), device)
    check_shape("q_s", q_s, "M, H", (rows, heads))
    check_tensor("k_cache", k_cache, (q.dtype,), device)
    check_shape("k_cache", k_cache, "pages, P, D", (None, None, head_size))
    check_tensor("k_s_cache", k_s_cache, (q_s.dtype,), device)
    check_shape("k_s_cache", k_s_cache, "pages, P", (k_cache.shape[0], k_cache.shape[1]))


def _check_batch(cu_seqlen_q: Tensor, k_seqlens: Tensor, block_offset: Tensor, device: torch.device) -> None:
    check_tensor("k_seqlens", k_seqlens, INDICES, device)
    check_shape("k_seqlens", k_seqlens, "B", (None,))
    requests = k_seqlens.shape[0]
    check_tensor("cu_seqlen_q", cu_seqlen_q, INDICES, device)
    check_shape("cu_seqlen_q", cu_seqlen_q, "B + 1", (requests + 1,))
    check_tensor("block_offset", block_offset, INDICES, device)
    check_shape("block_offset", block_offset, "B, max_pages", (requests, None))


def _check_visibility(causal: bool, raw_k_seqlens: Tensor | None, compress_ratio: int, k_seqlens: Tensor) -> None:
    check_flag("causal", causal)
    check_int("compress_ratio", compress_ratio, 1)
    if raw_k_seqlens is None:
        if compress_ratio != 1:
            raise ValueError(f"compress_ratio must be 1 without raw_k_seqlens, got {compress_ratio}")
        return
    check_tensor("raw_k_seqlens", raw_k_seqlens, INDICES, k_seqlens.device)
    check_shape("raw_k_seqlens", raw_k_seqlens, "B", (k_seqlens.shape[0],))
    if not causal:
        raise ValueError("raw_k_seqlens must be None unless causal is True, since it only moves the causal limit")
