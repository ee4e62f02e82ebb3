"""DeepGEMM's indexer functions, on our kernel. DeepGEMM itself is never imported.

Sizes, strides and bad values are as for `fp8_index`. The functions that score take `backend`, as it does. As in
DeepGEMM, their results are views of padded rows: each row starts at a multiple of 16 bytes.
"""

import torch
from torch import Tensor

from .. import reference
from .._common.arguments import INDICES, check_int, check_tensor
from .._common.device import device_info
from .._common.dispatch import Backend, uses_triton
from .._common.launch_cache import find_call
from .._common.sizes import round_up
from .._score import checks, ops
from ..api_cache import split_packed_cache

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "set_num_sms",
]

_WIDTH_MULTIPLE = 4
"""The engines' top-k kernels load four scores at once."""


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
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
        max_seqlen_k: If not 0, the width of the result, whose column 0 is then each row's first key. A longer range is
            cut short.

    Returns:
        The scores, float32 `[M, N]` or `[M, max_seqlen_k]`.
    """
    k, k_s = kv if isinstance(kv, (tuple, list)) and len(kv) == 2 else (None, None)  # The checks refuse the rest.
    tensors = (q, weights, k, k_s, starts, ends)
    options = ops.FlatOptions(clean_logits, max_seqlen_k, _WIDTH_MULTIPLE, backend)
    key, call = find_call(fp8_mqa_logits, tensors, options)
    if call is None:
        checks.check_flat(q, kv, weights, starts, ends, options)
        if not uses_triton(backend, q.device):
            return _with_padded_rows(_flat_reference(q, *kv, weights, starts, ends, max_seqlen_k))
        checks.check_kernel_limits(q, weights, None, "the number of keys", kv[0].shape[0])
        checks.check_at_most_columns("max_seqlen_k", max_seqlen_k)
        checks.check_no_gradient(q, weights, *kv)
        call = ops.SCORE_FLAT.prepare(key, tensors, options)
    return _first_columns(call(*tensors)[0], max_seqlen_k or kv[0].shape[0])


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
            return _with_padded_rows(_paged_reference(q, cache, weights, context_lens, block_table, max_len))
        checks.check_kernel_limits(q, weights, cache.shape[1], "max_len", max_len)
        checks.check_no_gradient(q, weights)
        call = ops.SCORE_UNIFORM.prepare(key, tensors, options._replace(width=round_up(max_len, _WIDTH_MULTIPLE)))
    return _first_columns(call(*tensors)[0], max_len)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    *,
    backend: Backend = None,
) -> Tensor:
    """`fp8_mqa_logits`, under DeepGEMM's later name and keywords. `q` is `(values, None)`: FP4 is refused.

    The DeepGEMM in vLLM has dropped `clean_logits`, so an int in its place is `max_seqlen_k`. By default the result is
    cleaned only if `max_seqlen_k` is 0.
    """
    if clean_logits is None or isinstance(clean_logits, bool):
        clean = not max_seqlen_k if clean_logits is None else clean_logits
    elif max_seqlen_k == 0:
        clean, max_seqlen_k = not clean_logits, clean_logits
    else:
        raise TypeError("max_seqlen_k must be given once, but an int in the place of clean_logits gives it too")
    ranges = (cu_seq_len_k_start, cu_seq_len_k_end)
    return fp8_mqa_logits(_fp8_queries(q, logits_dtype), kv, weights, *ranges, clean, max_seqlen_k, backend=backend)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: None = None,
    *,
    backend: Backend = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, under DeepGEMM's later name and keywords. `q` is `(values, None)`: FP4 is refused."""
    values = _fp8_queries(q, logits_dtype)
    _refuse_indices(indices)
    batch = (context_lens, block_table, schedule_meta, max_context_len)
    return fp8_paged_mqa_logits(values, kv_cache, weights, *batch, clean_logits, backend=backend)


def get_num_sms() -> int:
    """The current GPU's number of multiprocessors, or 1 without a GPU."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return device_info(device).multiprocessors


def set_num_sms(num_sms: int) -> None:
    """Has no effect, since our kernels use every multiprocessor. vLLM calls it to leave some free for communication."""
    check_int("num_sms", num_sms, 1)


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int, indices: None = None) -> Tensor:
    """A schedule in DeepGEMM's shape, int32 `[num_sms + 1, 2]`, for callers that copy it into a buffer of their own.

    It holds zeros, because our kernel shares out the work by itself. Do not hand it to DeepGEMM.
    """
    check_tensor("context_lens", context_lens, INDICES)
    check_int("block_kv", block_kv, 1)
    check_int("num_sms", num_sms, 1)
    _refuse_indices(indices)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def _fp8_queries(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> Tensor:
    if not isinstance(q, (tuple, list)) or len(q) != 2:
        raise TypeError(f"q must be a pair of the FP8 queries and None, got {type(q).__name__}")
    if q[1] is not None:
        raise NotImplementedError("FP4 and MXFP8 queries are not supported: q[1], their block scales, must be None")
    if logits_dtype != torch.float32:
        raise NotImplementedError(f"logits_dtype must be torch.float32, got {logits_dtype}")
    return q[0]


def _refuse_indices(indices: object) -> None:
    if indices is not None:
        raise NotImplementedError("indices must be None: DeepGEMM's variable-length form for sm100 is not supported")


def _first_columns(scores: Tensor, width: int) -> Tensor:
    return scores if scores.shape[1] == width else scores[:, :width]


def _with_padded_rows(scores: Tensor) -> Tensor:
    width = scores.shape[1]
    return _first_columns(torch.nn.functional.pad(scores, (0, -width % _WIDTH_MULTIPLE)), width)


def _flat_reference(
    q: Tensor, k: Tensor, k_s: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, max_seqlen_k: int
) -> Tensor:
    boundaries = torch.arange(2, device=q.device) * q.shape[0]
    page = boundaries[:1]
    scores = reference.fp8_index(q, weights, k[None], k_s[None], boundaries, page + k.shape[0], page[None])
    scores, keys = _within(scores, starts[:, None], ends), k.shape[0]
    if max_seqlen_k == 0:
        return scores
    key = starts.long().clamp(0, keys)[:, None] + torch.arange(max_seqlen_k, device=q.device)
    return torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).gather(1, key.clamp(max=keys))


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
