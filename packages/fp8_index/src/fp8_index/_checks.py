"""Refusals and their messages."""

import torch
from torch import Tensor

from ._arguments import FLOATS, INDICES, check_flag, check_int, check_shape, check_tensor
from ._dispatch import needs_grad

_MOST_HEADS = 128
_HEAD_SIZES = (32, 64, 128, 256)
_PAGE_SIZES = (16, 32, 64, 128, 256)
# The kernels count columns in int32, and round them up to whole tiles.
_MOST_COLUMNS = 1 << 30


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
    check_tensor("q", q, (torch.float8_e4m3fn,))
    check_tensor("q_s", q_s, (torch.float32,))
    _, heads, head_size = q.shape
    if not 1 <= heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    if not any(head_size == size for size in _HEAD_SIZES):
        raise ValueError(f"q must have a head size in {_HEAD_SIZES}, got {head_size}")
    if not any(k_cache.shape[1] == size for size in _PAGE_SIZES):
        raise ValueError(f"k_cache must have a page size in {_PAGE_SIZES}, got {k_cache.shape[1]}")
    if width > _MOST_COLUMNS:
        raise ValueError(f"max_k_seqlen must be at most {_MOST_COLUMNS}, got {width}")
    if needs_grad(q, q_s, k_cache, k_s_cache):
        raise ValueError(
            "q, q_s, k_cache and k_s_cache must not require a gradient, since the kernel computes none; "
            "detach them, call under torch.no_grad() or pass backend='reference'"
        )


def score_width(max_k_seqlen: int | None, k_cache: Tensor, block_offset: Tensor) -> int:
    return block_offset.shape[1] * k_cache.shape[1] if max_k_seqlen is None else max_k_seqlen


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
