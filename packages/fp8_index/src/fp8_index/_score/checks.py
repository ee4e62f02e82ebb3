"""Refusals of the scoring, and their messages."""

import torch
from torch import Tensor

from .._cache.checks import check_packed_cache
from .._common.arguments import FLOATS, INDICES, check_flag, check_int, check_shape, check_tensor
from .._common.launch_cache import Tensors
from .ops import FlatOptions, Options, ScheduleOptions

_FP8 = (torch.float8_e4m3fn,)
_FLOAT32 = (torch.float32,)
_MOST_HEADS = 128
_HEAD_SIZES = (32, 64, 128, 256)
_PAGE_SIZES = (16, 32, 64, 128, 256)
# The kernels count columns in int32, and round them up to whole tiles.
_MOST_COLUMNS = 1 << 30


def check_scoring(tensors: Tensors, options: Options) -> None:
    q, q_s, k_cache, k_s_cache, cu_seqlen_q, k_seqlens, block_offset, raw_k_seqlens = tensors
    check_tensor("q", q, (*_FP8, *FLOATS))
    check_shape("q", q, "M, H, D", (None, None, None))
    rows, heads, head_size = q.shape
    _check("q_s", q_s, (torch.float32, torch.float64), q, "M, H", (rows, heads))
    _check("k_cache", k_cache, (q.dtype,), q, "pages, P, D", (None, None, head_size))
    _check("k_s_cache", k_s_cache, (q_s.dtype,), q, "pages, P", (k_cache.shape[0], k_cache.shape[1]))
    _check("k_seqlens", k_seqlens, INDICES, q, "B", (None,))
    requests = k_seqlens.shape[0]
    _check("cu_seqlen_q", cu_seqlen_q, INDICES, q, "B + 1", (requests + 1,))
    _check("block_offset", block_offset, INDICES, q, "B, max_pages", (requests, None))
    check_flag("causal", options.causal)
    check_int("compress_ratio", options.compress_ratio, 1)
    if raw_k_seqlens is not None:
        _check("raw_k_seqlens", raw_k_seqlens, INDICES, q, "B", (requests,))
        if not options.causal:
            raise ValueError("raw_k_seqlens must be None unless causal is True, since it only moves the causal limit")
    elif options.compress_ratio != 1:
        raise ValueError(f"compress_ratio must be 1 without raw_k_seqlens, got {options.compress_ratio}")
    if options.max_q_seqlen is not None:
        check_int("max_q_seqlen", options.max_q_seqlen, 0)
    if options.width is not None:
        check_int("max_k_seqlen", options.width, 0)
    check_flag("return_row_k_seqlens", options.return_row_k_seqlens)
    check_flag("trim_causal_tail", options.trim_causal_tail)


def check_schedule(schedule: Tensor | None, q: Tensor) -> None:
    if schedule is not None:
        _check("schedule", schedule, (torch.int32,), q, "programs, 3", (None, 3))


def check_prepare_schedule(cu_seqlen_q: Tensor, k_seqlens: Tensor, options: ScheduleOptions) -> None:
    check_tensor("k_seqlens", k_seqlens, INDICES)
    check_shape("k_seqlens", k_seqlens, "B", (None,))
    _check("cu_seqlen_q", cu_seqlen_q, INDICES, k_seqlens, "B + 1", (k_seqlens.shape[0] + 1,))
    check_int("heads", options.heads, 1)
    check_int("max_q_seqlen", options.max_q_seqlen, 0)


def check_flat(
    q: Tensor, kv: tuple[Tensor, Tensor], weights: Tensor, starts: Tensor, ends: Tensor, options: FlatOptions
) -> None:
    check_tensor("q", q, _FP8)
    check_shape("q", q, "M, H, D", (None, None, None))
    rows, heads, head_size = q.shape
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"kv must be a pair of the keys and their scales, got {type(kv).__name__}")
    _check("kv[0]", kv[0], _FP8, q, "N, D", (None, head_size))
    _check("kv[1]", kv[1], _FLOAT32, q, "N", (kv[0].shape[0],))
    _check("weights", weights, _FLOAT32, q, "M, H", (rows, heads))
    _check("starts", starts, INDICES, q, "M", (rows,))
    _check("ends", ends, INDICES, q, "M", (rows,))
    check_flag("clean_logits", options.clean)
    check_int("max_seqlen_k", options.max_seqlen_k, 0)


def check_uniform(tensors: Tensors, max_len: int, clean: bool) -> None:
    q, cache, weights, context_lens, block_table, schedule = tensors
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
    check_flag("clean_logits", clean)
    check_packed_cache(cache)


def check_kernel_limits(q: Tensor, q_s: Tensor, page_size: int | None, width_name: str, width: int) -> None:
    """Flat keys have no `page_size`."""
    check_tensor("q", q, _FP8)
    check_tensor("q_s", q_s, _FLOAT32)
    heads, head_size = q.shape[-2:]
    if not 1 <= heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    if not any(head_size == size for size in _HEAD_SIZES):
        raise ValueError(f"q must have a head size in {_HEAD_SIZES}, got {head_size}")
    if page_size is not None and not any(page_size == size for size in _PAGE_SIZES):
        raise ValueError(f"k_cache must have a page size in {_PAGE_SIZES}, got {page_size}")
    check_at_most_columns(width_name, width)


def check_no_gradient(*operands: Tensor) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        raise ValueError(
            "q, q_s, k_cache and k_s_cache must not require a gradient, since the kernel computes none; "
            "detach them, call under torch.no_grad() or pass backend='reference'"
        )


def check_at_most_columns(name: str, count: int) -> None:
    if count > _MOST_COLUMNS:
        raise ValueError(f"{name} must be at most {_MOST_COLUMNS}, got {count}")


def score_width(max_k_seqlen: int | None, k_cache: Tensor, block_offset: Tensor) -> int:
    return block_offset.shape[1] * k_cache.shape[1] if max_k_seqlen is None else max_k_seqlen


def _check(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], q: Tensor, axes: str, shape: tuple[int | None, ...]
) -> None:
    check_tensor(name, value, dtypes, q.device)
    check_shape(name, value, axes, shape)
