"""The public scoring function, and the schedule that its calls can share."""

from typing import Literal, overload

from torch import Tensor

from . import reference
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._score import checks, ops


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
    *,
    schedule: Tensor | None = None,
    backend: Backend = None,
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
    *,
    return_row_k_seqlens: Literal[True],
    trim_causal_tail: bool = False,
    schedule: Tensor | None = None,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...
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
    *,
    schedule: Tensor | None = None,
    backend: Backend = None,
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
    *,
    schedule: Tensor | None = None,
    backend: Backend = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Score every cached key of a request for each of its queries.

        score[m, n] = k_s[n] * sum_h q_s[m, h] * relu(q[m, h] . k[n])

    Args:
        q: `[M, H, D]` in `float8_e4m3fn`: the queries of all requests, one request after another. H is 1 to 128, and
            D is 32, 64, 128 or 256. Every tensor may have any strides.
        q_s: `[M, H]` in float32: each head's weight times its query's scale. May be negative.
        k_cache: `[pages, P, D]` in `float8_e4m3fn`. P is a power of two from 16 to 256.
        k_s_cache: `[pages, P]` in float32: each key's scale. May be negative.
        cu_seqlen_q: `[B + 1]`. Request b owns the rows from `cu_seqlen_q[b]` up to `cu_seqlen_q[b + 1]`. A boundary is
            clamped between the one before it and M, and a row that no request owns sees no key. This and the other
            index tensors are int32 or int64.
        k_seqlens: `[B]`: each request's number of keys. What the cache holds beyond them has no effect.
        block_offset: `[B, max_pages]`: each request's pages, in order. A key scores `-inf` if its page id is outside
            the pool, or if the table is too short to name its page.
        max_q_seqlen: The most queries in one request. It only chooses the tile, so a wrong value costs only time.
        max_k_seqlen: The width of the result, by default `max_pages * P`. Keys beyond it are not scored.
        causal: Whether query i of a request sees `k_len - q_len + i + 1` keys rather than all `k_len`.
        raw_k_seqlens, compress_ratio: For a causal call on a cache with one key per `compress_ratio` tokens, each
            request's number of tokens, `[B]`. Query i sees `(raw_len - q_len + i + 1) // compress_ratio` keys. Either
            causal count is clamped to `[0, k_len]`.
        return_row_k_seqlens: Whether to return how many keys each row sees too. `max_k_seqlen` does not cap this.
        trim_causal_tail: Whether to leave the columns that a row does not see unwritten, rather than `-inf`.
        schedule: From `prepare_schedule`. It only shares out the work, so a stale or wrong one costs only time.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        The scores, float32 `[M, max_k_seqlen]`, and if asked for the counts, int32 `[M]`. Inputs that require a
        gradient need `backend="reference"`.
    """
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens, schedule)
    options = ops.Options(
        max_q_seqlen, max_k_seqlen, causal, compress_ratio, trim_causal_tail, return_row_k_seqlens, backend
    )
    key, call = find_call(fp8_index, tensors, options)
    if call is None:
        checks.check_scoring(tensors[:-1], options)
        checks.check_schedule(schedule, q)
        if not uses_triton(backend, q.device):
            visibility = (max_q_seqlen, max_k_seqlen, causal, raw_k_seqlens, compress_ratio)
            return reference.fp8_index(*tensors[:7], *visibility, return_row_k_seqlens, trim_causal_tail)
        width = checks.score_width(max_k_seqlen, k_cache, block_offset)
        checks.check_kernel_limits(q, q_s, k_cache.shape[1], "max_k_seqlen", width)
        checks.check_no_gradient(q, q_s, k_cache, k_s_cache)
        call = ops.SCORE.prepare(key, tensors, options._replace(width=width))
    scores, row_k_seqlens = call(*tensors)
    return (scores, row_k_seqlens) if return_row_k_seqlens else scores


def prepare_schedule(
    cu_seqlen_q: Tensor, k_seqlens: Tensor, heads: int, max_q_seqlen: int = 1, *, backend: Backend = None
) -> Tensor:
    """Share out a batch's scoring once, for the `schedule` of every layer's `fp8_index` or `fp8_index_topk`.

    Without one, each call measures the batch for itself, which takes a few microseconds. The results have the same bits
    with any schedule, even one that was made for other lengths.

    Args:
        cu_seqlen_q, k_seqlens: As for `fp8_index`.
        heads: The queries' H.
        max_q_seqlen: The most queries in one request. Give the scoring the same value, so that it has the same tile.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU. The reference shares
            out nothing, so its schedule is empty, and a call that is given an empty one measures the batch itself.

    Returns:
        An int32 tensor whose contents are private. Its shape does not depend on the batch.
    """
    tensors, options = (cu_seqlen_q, k_seqlens), ops.ScheduleOptions(heads, max_q_seqlen, backend)
    key, call = find_call(prepare_schedule, tensors, options)
    if call is None:
        checks.check_prepare_schedule(cu_seqlen_q, k_seqlens, options)
        if not uses_triton(backend, k_seqlens.device):
            return reference.prepare_schedule(cu_seqlen_q, k_seqlens, heads, max_q_seqlen)
        call = ops.PREPARE_SCHEDULE.prepare(key, tensors, options)
    schedule: Tensor = call(*tensors)[0]
    return schedule
