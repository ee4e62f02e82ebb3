"""The public functions that select keys."""

from torch import Tensor

from . import reference
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._score import checks as score_checks
from ._topk import checks, ops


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
    tensors = (scores, lengths) if out is None else (scores, lengths, out)
    options = ops.Options(k, backend)
    key, call = find_call(topk, tensors, options)
    if call is None:
        checks.check_topk(scores, k, lengths, out)
        if not uses_triton(backend, scores.device):
            return reference.topk(scores, k, lengths, out=out)
        checks.check_kernel_limits(scores, k)
        call = (ops.TOPK.prepare if out is None else ops.prepare_topk_into)(key, tensors, options)
    results: tuple[Tensor, ...] = call(*tensors)
    return results[0] if out is None else out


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
    schedule: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """`topk` of `fp8_index`, in bounded memory. See those two for the other arguments; here `causal` defaults to true.

    Args:
        workspace_bytes: The most memory to hold in scores, the top-k's partial results included. Rows are scored and
            selected in as many windows as that takes. It must fit one row of `max_k_seqlen` scores, so a tight
            `max_k_seqlen` means fewer windows. With room for only one or two, long rows are selected slowly.
        skip_short_rows: Whether a row that sees at most k keys takes them all without being scored. That saves its
            time. It changes the result only where such a row would score NaN or `-inf`, as with a bad page id.
        as_slots: Whether to give each key as its row of the pool, `page * P + place`, which is what `sparse_attention`
            takes. That costs one more launch. A key of a skipped row whose page is not in the pool becomes -1.
        schedule: From `prepare_schedule`. It goes unused if the rows take more than one window.

    Returns:
        Each row's keys, counted within its request or as slots, and padded with -1: int32 `[M, k]`.
    """
    tensors = (q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens, schedule)
    options = ops.ScoreAndSelectOptions(
        k, max_q_seqlen, max_k_seqlen, causal, compress_ratio, workspace_bytes, skip_short_rows, as_slots, backend
    )
    key, call = find_call(fp8_index_topk, tensors, options)
    if call is None:
        checks.check_score_and_select(tensors[:-1], options)
        score_checks.check_schedule(schedule, q)
        if not uses_triton(backend, q.device):
            return reference.fp8_index_topk(
                *tensors[:7],
                k,
                causal=causal,
                max_q_seqlen=max_q_seqlen,
                max_k_seqlen=max_k_seqlen,
                raw_k_seqlens=raw_k_seqlens,
                compress_ratio=compress_ratio,
                workspace_bytes=workspace_bytes,
                skip_short_rows=skip_short_rows,
                as_slots=as_slots,
            )
        width = score_checks.score_width(max_k_seqlen, k_cache, block_offset)
        score_checks.check_kernel_limits(q, q_s, k_cache.shape[1], "max_k_seqlen", width)
        score_checks.check_at_most_columns("k", k)
        call = ops.SCORE_AND_SELECT.prepare(key, tensors, options._replace(width=width))
    chosen: Tensor = call(*tensors)[0]
    return chosen
