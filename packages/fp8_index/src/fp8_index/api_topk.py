"""The public functions that select keys."""

from torch import Tensor

from . import reference
from ._common.dispatch import Backend, needs_grad, uses_triton
from ._score import checks
from ._topk import ops


def topk(
    scores: Tensor, k: int, lengths: Tensor | None = None, *, out: Tensor | None = None, backend: Backend = None
) -> Tensor:
    """The columns of each row's k highest scores, exactly.

    A tie goes to the lower column, and the two zeros tie. NaN and `-inf` are never chosen. A row with fewer than k
    other scores is padded at the end with -1. The order within a row is repeatable, but not by score.

    Args:
        scores: `[M, N]` in float16, bfloat16 or float32. N is at most 2^30. Every tensor may have any strides, but
            rows are read fastest if they are contiguous, and N and the row stride are multiples of 4.
        k: How many to choose, from 0 up. It may exceed N.
        lengths: `[M]` in int32 or int64: only each row's first `lengths[m]` scores take part. Clamped to `[0, N]`.
        out: `[M, k]` in int32, to hold the result.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        The columns, int32 `[M, k]`.
    """
    checks.check_topk(scores, k, lengths, out)
    if not uses_triton(backend, scores.device):
        return reference.topk(scores, k, lengths, out=out)
    checks.check_topk_limits(scores, k)
    return ops.topk(scores.detach(), k, lengths, out)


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
    backend: Backend = None,
) -> Tensor:
    """`topk` of `fp8_index`, in bounded memory. See those two for the other arguments; here `causal` defaults to true.

    Args:
        workspace_bytes: The most memory to hold in scores, the top-k's partial results included. Rows are scored and
            selected in as many windows as that takes. It must fit one row of `max_k_seqlen` scores and its partial
            results, so a tight `max_k_seqlen` means fewer windows.
        skip_short_rows: Whether a row that sees at most k keys takes them all without being scored. That saves its
            time. It changes the result only where such a row would score NaN or `-inf`, as with a bad page id.

    Returns:
        Each row's keys, counted within its request and padded with -1: int32 `[M, k]`.
    """
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset)
    checks.check_scoring(*tensors, max_q_seqlen, max_k_seqlen, causal, raw_k_seqlens, compress_ratio, False, False)
    checks.check_selection(k, workspace_bytes, skip_short_rows)
    if not uses_triton(backend, q.device):
        return reference.fp8_index_topk(
            *tensors,
            k,
            causal=causal,
            max_q_seqlen=max_q_seqlen,
            max_k_seqlen=max_k_seqlen,
            raw_k_seqlens=raw_k_seqlens,
            compress_ratio=compress_ratio,
            workspace_bytes=workspace_bytes,
            skip_short_rows=skip_short_rows,
        )
    width = checks.score_width(max_k_seqlen, k_cache, block_offset)
    if needs_grad(q, q_s, k_cache, k_s_cache):  # Indices have no gradient, so nothing is lost.
        q, q_s, k_cache, k_s_cache = q.detach(), q_s.detach(), k_cache.detach(), k_s_cache.detach()
    checks.check_kernel_limits(q, q_s, k_cache, k_s_cache, width)
    checks.check_at_most_columns("k", k)
    others = (q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset)
    return ops.score_and_select(
        q, k, *others, max_q_seqlen, width, causal, raw_k_seqlens, compress_ratio, workspace_bytes, skip_short_rows
    )
