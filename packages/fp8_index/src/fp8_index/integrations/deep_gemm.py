"""DeepGEMM's indexer functions, on our kernel. DeepGEMM itself is never imported.

Sizes, strides and bad values are as for `fp8_index`. Every function but the metadata's takes `backend`, as it does.
"""

import torch
from torch import Tensor

from .. import reference
from .._common.arguments import INDICES, check_int, check_tensor
from .._common.dispatch import Backend, uses_triton
from .._common.launch_cache import find_call
from .._score import checks, ops
from ..api_cache import split_packed_cache

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]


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
    k, k_s = kv if isinstance(kv, (tuple, list)) and len(kv) == 2 else (None, None)  # The checks refuse the rest.
    tensors, options = (q, weights, k, k_s, starts, ends), ops.FlatOptions(clean_logits, backend)
    key, call = find_call(fp8_mqa_logits, tensors, options)
    if call is None:
        checks.check_flat(q, kv, weights, starts, ends, clean_logits)
        if not uses_triton(backend, q.device):
            return _flat_reference(q, *kv, weights, starts, ends)
        checks.check_kernel_limits(q, weights, None, "the number of keys", kv[0].shape[0])
        checks.check_no_gradient(q, weights, *kv)
        call = ops.SCORE_FLAT.prepare(key, tensors, options)
    scores: Tensor = call(*tensors)[0]
    return scores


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
    given = (q, cache, weights, context_lens, block_table, schedule)
    options = ops.UniformOptions(max_len, clean_logits, backend)
    key, call = find_call(fp8_paged_mqa_logits, given, options)
    # The cache holds both the keys and the scales. The schedule is only checked.
    tensors = (q, weights, cache, cache, context_lens, block_table, None)
    if call is None:
        checks.check_uniform(given, max_len, clean_logits)
        if not uses_triton(backend, q.device):
            return _paged_reference(q, cache, weights, context_lens, block_table, max_len)
        checks.check_kernel_limits(q, weights, cache.shape[1], "max_len", max_len)
        checks.check_no_gradient(q, weights)
        call = ops.SCORE_UNIFORM.prepare(key, tensors, options)
    scores: Tensor = call(*tensors)[0]
    return scores


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int) -> Tensor:
    """A schedule in DeepGEMM's shape, int32 `[num_sms + 1, 2]`, for callers that copy it into a buffer of their own.

    It holds zeros, because our kernel shares out the work by itself. Do not hand it to DeepGEMM.
    """
    check_tensor("context_lens", context_lens, INDICES)
    check_int("block_kv", block_kv, 1)
    check_int("num_sms", num_sms, 1)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def _flat_reference(q: Tensor, k: Tensor, k_s: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    boundaries = torch.arange(2, device=q.device) * q.shape[0]
    page = boundaries[:1]
    scores = reference.fp8_index(q, weights, k[None], k_s[None], boundaries, page + k.shape[0], page[None])
    return _within(scores, starts[:, None], ends)


def _paged_reference(q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, width: int) -> Tensor:
    requests, queries = q.shape[:2]
    boundaries = torch.arange(requests + 1, device=q.device) * queries
    operands = (q.flatten(0, 1), weights, *split_packed_cache(cache), boundaries)
    if lengths.ndim == 1:
        return reference.fp8_index(*operands, lengths, table, max_k_seqlen=width, causal=True)
    longest = lengths[:, -1] if queries else lengths.new_zeros(requests)
    return _within(reference.fp8_index(*operands, longest, table, max_k_seqlen=width), 0, lengths.flatten())


def _within(scores: Tensor, starts: Tensor | int, ends: Tensor) -> Tensor:
    column = torch.arange(scores.shape[1], device=scores.device)
    return scores.where((column >= starts) & (column < ends[:, None]), -torch.inf)
