# A copy of shared/src/kernel_shared/copied/attention/decode/step.py. Edit that file and run `nox -s sync`.
"""The tensors of one decoding step, and their checks."""

from typing import NamedTuple

from torch import Tensor

from ...arguments import FLOATS, INDICES, check_shape, check_tensor
from ..heads import check_heads


class Step(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    g_cache: Tensor | None
    cache_seqlens: Tensor
    seq_start: Tensor | None
    block_table: Tensor | None
    cu_seqlens_q: Tensor | None


def check_step(step: Step, scale: float | None) -> None:
    q, k_cache, v_cache, g_cache, cache_seqlens, seq_start, block_table, cu_seqlens_q = step
    check_tensor("q", q, FLOATS)
    if cu_seqlens_q is None:
        if q.ndim == 3:
            raise ValueError(f"q must have shape [B, Sq, HQ, K] unless cu_seqlens_q is given, got {list(q.shape)}")
        check_shape("q", q, "B, Sq, HQ, K", (None, None, None, None))
        batch = q.shape[0]
    else:
        check_shape("q", q, "T, HQ, K", (None, None, None))
        check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, q.device)
        if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape[0] == 0:
            raise ValueError(f"cu_seqlens_q must have shape [B + 1], got {list(cu_seqlens_q.shape)}")
        batch = cu_seqlens_q.shape[0] - 1
    heads, key_size = q.shape[-2:]

    axes = "B, Tmax" if block_table is None else "pages, P"
    check_tensor("k_cache", k_cache, (q.dtype,), q.device)
    check_shape("k_cache", k_cache, f"{axes}, H, K", (batch if block_table is None else None, None, None, key_size))
    pages, page_size, key_heads, _ = k_cache.shape
    check_tensor("v_cache", v_cache, (q.dtype,), q.device)
    check_shape("v_cache", v_cache, f"{axes}, H, V", (pages, page_size, key_heads, None))
    if g_cache is not None:
        check_tensor("g_cache", g_cache, FLOATS, q.device)
        check_shape("g_cache", g_cache, f"{axes}, HQ", (pages, page_size, heads))
    check_heads(q.new_empty((0, 0, heads, key_size)), k_cache[:0], v_cache[:0], scale)
    check_requests(cache_seqlens, seq_start, block_table, k_cache, batch, key_heads)


def check_requests(
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    block_table: Tensor | None,
    cache: Tensor,
    batch: int,
    key_heads: int,
) -> None:
    check_tensor("cache_seqlens", cache_seqlens, INDICES, cache.device)
    check_shape("cache_seqlens", cache_seqlens, "B", (batch,))
    if seq_start is not None:
        check_tensor("seq_start", seq_start, INDICES, cache.device)
        if seq_start.ndim == 2:
            check_shape("seq_start", seq_start, "B, H", (batch, key_heads))
        else:
            check_shape("seq_start", seq_start, "B", (batch,))
    if block_table is not None:
        check_tensor("block_table", block_table, INDICES, cache.device)
        check_shape("block_table", block_table, "B, pages of a request", (batch, None))
        page_size = cache.shape[1]
        if block_table.shape[1] > 1 and not any([page_size == 1 << bits for bits in range(31)]):  # noqa: C419
            raise ValueError(f"the page size P of the caches [pages, P, ...] must be a power of two, got {page_size}")
