"""DeepGEMM's indexer functions, on our kernel. DeepGEMM itself is never imported.

Sizes, strides and bad values are as for `fp8_index`. Every function but the metadata's takes `backend`, as it does.
"""

import torch
from torch import Tensor

from .. import reference
from .._common.arguments import INDICES, check_flag, check_int, check_shape, check_tensor
from .._common.dispatch import Backend, uses_triton
from .._score import checks, ops
from ..api_cache import split_packed_cache

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]

_FP8 = (torch.float8_e4m3fn,)
_FLOAT32 = (torch.float32,)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean_logits: bool = True,
    *,
    backend: Backend = None,
) -> Tensor:
    """Score flat keys, each row within its own range.

    Args:
        q: `[M, H, D]` in `float8_e4m3fn`.
        kv: The keys, `[N, D]` in `float8_e4m3fn`, and their scales, `[N]` in float32.
        weights: `[M, H]` in float32.
        starts, ends: `[M]` in int32 or int64. Row m sees the keys from `starts[m]` up to `ends[m]`, clamped to
            `[0, N]`.
        clean_logits: Whether the other columns hold `-inf`, rather than anything.

    Returns:
        The scores, float32 `[M, N]`.
    """
    check_tensor("q", q, _FP8)
    check_shape("q", q, "M, H, D", (None, None, None))
    rows, heads, head_size = q.shape
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"kv must be a pair of the keys and their scales, got {type(kv).__name__}")
    k, k_s = kv
    _check("kv[0]", k, _FP8, q, "N, D", (None, head_size))
    _check("kv[1]", k_s, _FLOAT32, q, "N", (k.shape[0],))
    _check("weights", weights, _FLOAT32, q, "M, H", (rows, heads))
    _check("starts", starts, INDICES, q, "M", (rows,))
    _check("ends", ends, INDICES, q, "M", (rows,))
    check_flag("clean_logits", clean_logits)
    keys = k.shape[0]
    if not uses_triton(backend, q.device):
        boundaries = torch.arange(2, device=q.device) * rows
        page = boundaries[:1]
        scores = reference.fp8_index(q, weights, k[None], k_s[None], boundaries, page + keys, page[None])
        return _within(scores, starts[:, None], ends)
    checks.check_scorer_limits(q, weights, k, k_s)
    checks.check_at_most_columns("the number of keys", keys)
    return ops.score_flat(q, weights, k, k_s, starts, ends, clean_logits)


def fp8_paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule: Tensor | None,
    max_len: int,
    clean_logits: bool = False,
    *,
    backend: Backend = None,
) -> Tensor:
    """Score a packed, paged cache for the same number of queries from each request.

    Args:
        q: `[B, Q, H, D]` in `float8_e4m3fn`, with any Q.
        cache: `[pages, P, 1, D + 4]` in uint8, as for `split_packed_cache`.
        weights: `[B * Q, H]` in float32.
        context_lens: `[B, Q]`: how many keys each query sees, which its request's last query caps. Or `[B]`: how many
            the last query sees, with one fewer for each query before it. This and the table are int32 or int64.
        block_table: `[B, max_pages]`.
        schedule: What `get_paged_mqa_logits_metadata` returned, or `None`. The kernel schedules itself, so one made
            for other lengths does no harm.
        max_len: The width of the result.
        clean_logits: Whether the columns that a query does not see hold `-inf`, rather than anything.

    Returns:
        The scores, float32 `[B * Q, max_len]`.
    """
    check_tensor("q", q, _FP8)
    check_shape("q", q, "B, Q, H, D", (None, None, None, None))
    requests, queries, heads, head_size = q.shape
    _check("cache", cache, (torch.uint8,), q, "pages, P, 1, D + 4", (None, None, 1, head_size + 4))
    _check("weights", weights, _FLOAT32, q, "B * Q, H", (requests * queries, heads))
    check_tensor("context_lens", context_lens, INDICES, q.device)
    if context_lens.ndim == 1:
        check_shape("context_lens", context_lens, "B", (requests,))
    else:
        check_shape("context_lens", context_lens, "B, Q", (requests, queries))
    _check("block_table", block_table, INDICES, q, "B, max_pages", (requests, None))
    if schedule is not None:
        _check("schedule", schedule, (torch.int32,), q, "multiprocessors + 1, 2", (None, 2))
    check_int("max_len", max_len, 0)
    check_flag("clean_logits", clean_logits)
    q, (k_cache, k_s_cache) = q.flatten(0, 1), split_packed_cache(cache)
    if context_lens.ndim == 1:
        k_seqlens, ends = context_lens, None
    elif queries == 0:
        k_seqlens, ends = context_lens.new_zeros(requests), None
    else:
        k_seqlens, ends = context_lens[:, -1], (context_lens.flatten() if queries > 1 else None)

    if not uses_triton(backend, q.device):
        boundaries = torch.arange(requests + 1, device=q.device) * queries
        tensors = (q, weights, k_cache, k_s_cache, boundaries, k_seqlens, block_table)
        scores = reference.fp8_index(*tensors, max_k_seqlen=max_len, causal=ends is None)
        return _within(scores, 0, ends)
    checks.check_at_most_columns("max_len", max_len)
    checks.check_kernel_limits(q, weights, k_cache, k_s_cache, max_len)
    return ops.score_uniform(q, weights, k_cache, k_s_cache, k_seqlens, block_table, ends, max_len, clean_logits)


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int) -> Tensor:
    """A schedule in DeepGEMM's shape, int32 `[num_sms + 1, 2]`, for callers that copy it into a buffer of their own.

    It holds zeros, because our kernel shares out the work by itself. Do not hand it to DeepGEMM.
    """
    check_tensor("context_lens", context_lens, INDICES)
    check_int("block_kv", block_kv, 1)
    check_int("num_sms", num_sms, 1)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def _check(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], q: Tensor, axes: str, shape: tuple[int | None, ...]
) -> None:
    check_tensor(name, value, dtypes, q.device)
    check_shape(name, value, axes, shape)


def _within(scores: Tensor, starts: Tensor | int, ends: Tensor | None) -> Tensor:
    if ends is None:
        return scores
    column = torch.arange(scores.shape[1], device=scores.device)
    return scores.where((column >= starts) & (column < ends[:, None]), -torch.inf)
