"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

import contextlib
from typing import Literal, overload

import torch
from torch import Tensor

from ._cache import packed
from ._cache.checks import check_quantize, check_write_cache, check_write_latent_cache
from ._cache.latent import as_pages
from ._loss.reference import indexer_loss
from ._prepare.checks import check_keys, check_queries
from ._prepare.ops import KeyOptions, QueryOptions
from ._prepare.rotation import rotate
from ._score.checks import check_prepare_schedule, check_scoring, score_width
from ._score.ops import Options, ScheduleOptions
from ._sparse.cache_format import GROUP_SIZE
from ._sparse.reference import attention_target, sparse_attention
from ._topk.checks import check_score_and_select, check_topk, check_workspace
from ._topk.ops import ScoreAndSelectOptions

__all__ = [
    "attention_target",
    "fp8_index",
    "fp8_index_topk",
    "indexer_loss",
    "prepare_keys",
    "prepare_queries",
    "prepare_schedule",
    "quantize",
    "sparse_attention",
    "topk",
    "write_cache",
    "write_latent_cache",
]

_ELEMENTS_AT_ONCE = 1 << 26


@overload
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
    return_row_k_seqlens: Literal[False] = False,
    trim_causal_tail: bool = False,
) -> Tensor: ...
@overload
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
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    check_scoring(
        (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens),
        Options(max_q_seqlen, max_k_seqlen, causal, compress_ratio, trim_causal_tail, return_row_k_seqlens),
    )
    request, seen = _requests_and_counts(q.shape[0], cu_seqlen_q, k_seqlens, causal, raw_k_seqlens, compress_ratio)
    width = score_width(max_k_seqlen, k_cache, block_offset)
    scores = _score(q, q_s, k_cache, k_s_cache, block_offset, request, seen, width)
    return (scores, seen.int()) if return_row_k_seqlens else scores


def prepare_schedule(cu_seqlen_q: Tensor, k_seqlens: Tensor, heads: int, max_q_seqlen: int = 1) -> Tensor:
    """See `fp8_index.prepare_schedule`. The reference shares out no work, so its schedule is empty."""
    check_prepare_schedule(cu_seqlen_q, k_seqlens, ScheduleOptions(heads, max_q_seqlen))
    return k_seqlens.new_empty((0, 3), dtype=torch.int32)


def topk(scores: Tensor, k: int, lengths: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """See `topk` in the package."""
    check_topk(scores, k, lengths, out)
    width = scores.shape[1]
    eligible = scores > -torch.inf
    if lengths is not None:
        eligible &= torch.arange(width, device=scores.device) < lengths[:, None]
    # Adding zero turns -0 into 0, which a sort by bits would tell apart.
    best = (scores.detach() + 0.0).where(eligible, -torch.inf).sort(dim=1, descending=True, stable=True).indices[:, :k]
    columns = best.where(eligible.gather(1, best), width).sort(dim=1).values
    result = torch.nn.functional.pad(columns.where(columns < width, -1).int(), (0, k - columns.shape[1]), value=-1)
    return result if out is None else out.copy_(result)


def fp8_index_topk(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    k: int,
    *,
    causal: bool = True,
    max_q_seqlen: int | None = None,
    max_k_seqlen: int | None = None,
    raw_k_seqlens: Tensor | None = None,
    compress_ratio: int = 1,
    workspace_bytes: int = 512 << 20,
    skip_short_rows: bool = False,
    as_slots: bool = False,
) -> Tensor:
    """See `fp8_index_topk` in the package. Here `workspace_bytes` bounds the scores, but not their sorting."""
    check_score_and_select(
        (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens),
        ScoreAndSelectOptions(
            k, max_q_seqlen, max_k_seqlen, causal, compress_ratio, workspace_bytes, skip_short_rows, as_slots
        ),
    )
    rows, width = q.shape[0], score_width(max_k_seqlen, k_cache, block_offset)
    row_bytes = max(width * _score_dtype(q, q_s).itemsize, 1)
    check_workspace(workspace_bytes, row_bytes)
    request, seen = _requests_and_counts(rows, cu_seqlen_q, k_seqlens, causal, raw_k_seqlens, compress_ratio)
    seen = seen.clamp(max=width)
    out = seen.new_empty((rows, k), dtype=torch.int32)
    step = workspace_bytes // row_bytes
    for index in range((rows + step - 1) // step):
        part = slice(index * step, (index + 1) * step)
        out[part] = topk(
            _score(q[part], q_s[part], k_cache, k_s_cache, block_offset, request[part], seen[part], width), k
        )
    if skip_short_rows:
        column = torch.arange(k, dtype=torch.int32, device=q.device)
        out = out.where(seen[:, None] > k, column.where(column < seen[:, None], -1))
    return _as_slots(out, request, block_offset, k_cache) if as_slots else out


def quantize(x: Tensor, *, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """See `quantize` in the package. The arithmetic is float32's, whatever the input."""
    check_quantize(x, ue8m0)
    x = x.detach().float()
    amax = x.abs().amax(-1).clamp(min=1e-4)
    # Given a plain number, a GPU would multiply by its rounded reciprocal.
    scales = amax / torch.full_like(amax, torch.finfo(torch.float8_e4m3fn).max)
    if ue8m0:
        fraction = torch.frexp(scales).mantissa
        scales = (scales / fraction).where((fraction > 0.5) & scales.isfinite(), scales)
    return (x / scales[..., None]).to(torch.float8_e4m3fn), scales


def write_cache(
    k: Tensor, k_cache: Tensor, k_s_cache: Tensor | None, slot_mapping: Tensor, *, ue8m0: bool = False
) -> None:
    """See `write_cache` in the package."""
    k_cache, k_s_cache = packed.keys_and_scales(k_cache, k_s_cache)
    check_write_cache(k, k_cache, k_s_cache, slot_mapping, ue8m0)
    values, scales = quantize(k, ue8m0=ue8m0)
    _write_slots(k_cache.view(torch.uint8), values.view(torch.uint8), slot_mapping)
    _write_slots(k_s_cache, scales, slot_mapping)


def write_latent_cache(latent: Tensor, k_rope: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """See `write_latent_cache` in the package."""
    check_write_latent_cache(latent, k_rope, cache, slot_mapping)
    if cache.dtype == torch.uint8:
        values, scales = quantize(latent.unflatten(1, (-1, GROUP_SIZE)))
        parts = [x.contiguous().view(torch.uint8) for x in (values.flatten(1), scales, k_rope.detach().bfloat16())]
    else:
        parts = [x.detach().to(cache.dtype) for x in (latent, k_rope)]
    _write_slots(as_pages(cache), torch.cat(parts, 1), slot_mapping)


def prepare_queries(
    q: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    hadamard: bool = False,
    ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    """See `prepare_queries` in the package. A float64 q is transformed in float64."""
    check_queries((q, weights, cos, sin), QueryOptions(interleaved, hadamard, ue8m0))
    q = q.to(torch.promote_types(q.dtype, torch.float32))
    values, scales = quantize(_transform(q, cos[:, None], sin[:, None], interleaved, hadamard), ue8m0=ue8m0)
    return values, weights.detach().float() * scales


def prepare_keys(
    k: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    hadamard: bool = False,
    ue8m0: bool = False,
) -> None:
    """See `prepare_keys` in the package. A float64 k is normalised and transformed in float64."""
    cache = (k_cache, k_s_cache, slot_mapping)
    check_keys((k, norm_weight, norm_bias, cos, sin, *cache), KeyOptions(eps, interleaved, hadamard, ue8m0))
    dtype = torch.promote_types(k.dtype, torch.float32)
    k = torch.nn.functional.layer_norm(k.to(dtype), k.shape[1:], norm_weight.to(dtype), norm_bias.to(dtype), eps)
    write_cache(_transform(k, cos, sin, interleaved, hadamard), *cache, ue8m0=ue8m0)


def _transform(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, hadamard: bool) -> Tensor:
    x, size = rotate(x, cos.to(x.dtype), sin.to(x.dtype), interleaved), x.shape[-1]
    distance = 1
    while hadamard and distance < size:
        first, second = x.unflatten(-1, (size // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack((first + second, first - second), -2).flatten(-3)
        distance *= 2
    return x * size**-0.5 if hadamard else x


def _write_slots(pages: Tensor, rows: Tensor, slot_mapping: Tensor) -> None:
    slots = pages.shape[0] * pages.shape[1]
    if rows.shape[0] == 0 or slots == 0:
        return
    # Dropping the skipped rows would need a sync. Instead each repeats a real write, or else rewrites slot 0 as it is.
    in_pool = (slot_mapping >= 0) & (slot_mapping < slots)
    token = torch.arange(rows.shape[0], device=rows.device).where(in_pool, in_pool.int().argmax())
    slot = slot_mapping[token].where(in_pool[token], 0)
    pages[slot // pages.shape[1], slot % pages.shape[1]] = rows[token].where(in_pool.any(), pages[0, 0])


def _as_slots(keys: Tensor, request: Tensor, block_offset: Tensor, k_cache: Tensor) -> Tensor:
    pages, page_size, _ = k_cache.shape
    if block_offset.numel() == 0 or page_size == 0:
        return torch.full_like(keys, -1)
    entry, max_pages = keys // page_size, block_offset.shape[1]
    page = block_offset[request[:, None], entry.clamp(0, max_pages - 1)].long()
    found = (keys >= 0) & (entry < max_pages) & (page >= 0) & (page < pages)
    return (page * page_size + keys % page_size).where(found, -1).int()


def _score_dtype(q: Tensor, q_s: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else q_s.dtype


def _score(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    block_offset: Tensor,
    request: Tensor,
    seen: Tensor,
    width: int,
) -> Tensor:
    rows, heads, head_size = q.shape
    dtype = _score_dtype(q, q_s)
    scores = torch.full((rows, width), -torch.inf, dtype=dtype, device=q.device)
    columns = min(width, block_offset.shape[1] * k_cache.shape[1])
    if columns > 0 and k_cache.shape[0] > 0 and block_offset.shape[0] > 0:
        # Each row gathers its own keys, which needs no length on the host but would not fit in memory all at once.
        step = max(1, _ELEMENTS_AT_ONCE // (columns * (heads + head_size + 1)))
        for index in range((rows + step - 1) // step):
            part = slice(index * step, (index + 1) * step)
            scores[part, :columns] = _score_rows(
                q[part].to(dtype), q_s[part], k_cache, k_s_cache, block_offset[request[part]], seen[part], columns
            )
    return scores


def _requests_and_counts(
    rows: int, cu_seqlen_q: Tensor, k_seqlens: Tensor, causal: bool, raw_k_seqlens: Tensor | None, compress_ratio: int
) -> tuple[Tensor, Tensor]:
    """Each row's request, and the number of keys that it sees."""
    row = torch.arange(rows, device=cu_seqlen_q.device)
    if k_seqlens.shape[0] == 0:
        return torch.zeros_like(row), torch.zeros_like(row)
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
