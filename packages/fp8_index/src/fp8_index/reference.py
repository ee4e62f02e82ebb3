"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

import contextlib

import torch
from torch import Tensor

from . import _checks

__all__ = ["fp8_index"]

_ELEMENTS_AT_ONCE = 1 << 26


def fp8_index(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    max_q_seqlen: int | None = None,
    max_k_seqlen: int | None = None,
    causal: bool = False,
    raw_k_seqlens: Tensor | None = None,
    compress_ratio: int = 1,
    return_row_k_seqlens: bool = False,
    trim_causal_tail: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `fp8_index` in the package.

    Here q and the keys may have any float type and size, and gradients flow. The result is float64 if q or the scales
    are. A trimmed tail may hold anything, and here holds `-inf`.
    """
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset)
    options = (
        max_q_seqlen,
        max_k_seqlen,
        causal,
        raw_k_seqlens,
        compress_ratio,
        return_row_k_seqlens,
        trim_causal_tail,
    )
    _checks.check_scoring(*tensors, *options)
    rows, heads, head_size = q.shape
    width = _checks.score_width(max_k_seqlen, k_cache, block_offset)
    dtype = torch.float64 if q.dtype == torch.float64 else q_s.dtype
    scores = torch.full((rows, width), -torch.inf, dtype=dtype, device=q.device)
    if k_seqlens.shape[0] == 0:
        return (scores, k_seqlens.new_zeros(rows, dtype=torch.int32)) if return_row_k_seqlens else scores

    request, seen = _requests_and_counts(rows, cu_seqlen_q, k_seqlens, causal, raw_k_seqlens, compress_ratio)
    columns = min(width, block_offset.shape[1] * k_cache.shape[1])
    if columns > 0 and k_cache.shape[0] > 0:
        # Each row gathers its own keys, which needs no length on the host but would not fit in memory all at once.
        step = max(1, _ELEMENTS_AT_ONCE // (columns * (heads + head_size + 1)))
        for index in range((rows + step - 1) // step):
            part = slice(index * step, (index + 1) * step)
            scores[part, :columns] = _score_rows(
                q[part].to(dtype), q_s[part], k_cache, k_s_cache, block_offset[request[part]], seen[part], columns
            )
    return (scores, seen.int()) if return_row_k_seqlens else scores


def _requests_and_counts(
    rows: int, cu_seqlen_q: Tensor, k_seqlens: Tensor, causal: bool, raw_k_seqlens: Tensor | None, compress_ratio: int
) -> tuple[Tensor, Tensor]:
    """Each row's request, and the number of keys that it sees."""
    row = torch.arange(rows, device=cu_seqlen_q.device)
    boundaries = cu_seqlen_q.long().clamp(0, rows).cummax(0).values
    request = (torch.searchsorted(boundaries, row, right=True) - 1).clamp(0, k_seqlens.shape[0] - 1)
    longest = torch.iinfo(torch.int32).max
    seen = k_seqlens[request].long().clamp(0, longest)
    if causal:
        tokens = seen if raw_k_seqlens is None else raw_k_seqlens[request].long().clamp(0, longest)
        later_queries = boundaries[request + 1] - 1 - row
        seen = torch.minimum(seen, (tokens - later_queries).clamp(min=0) // compress_ratio)
    return request, seen.where((boundaries[0] <= row) & (row < boundaries[-1]), 0)


def _score_rows(
    q: Tensor, q_s: Tensor, k_cache: Tensor, k_s_cache: Tensor, tables: Tensor, seen: Tensor, columns: int
) -> Tensor:
    pages, page_size, _ = k_cache.shape
    column = torch.arange(columns, device=q.device)
    page, slot = tables[:, column // page_size].long(), column % page_size
    live = (column < seen[:, None]) & (page >= 0) & (page < pages)
    page = page.where(live, 0)
    # Zeroing what is hidden keeps its NaN out of the gradients too.
    keys = k_cache[page, slot].to(q.dtype).where(live[..., None], 0)
    scales = k_s_cache[page, slot].where(live, 0)
    kind = q.device.type
    with contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
        logits = keys @ q.transpose(1, 2)
    return (scales * (logits.relu() * q_s[:, None]).sum(-1)).where(live, -torch.inf)
