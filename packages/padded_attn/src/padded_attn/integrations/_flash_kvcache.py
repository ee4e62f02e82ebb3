"""FlashAttention 2's function for decoding: rotate, append, and attend."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from .._append.call import append
from .._common.arguments import FLOATS, INDICES, check_flag, check_int, check_shape, check_tensor
from .._common.attention.decode.reference import capacity
from .._common.attention.decode.step import Step
from .._common.attention.heads import without_autocast
from .._common.internals import in_any_autocast
from .._common.launch_cache import find_call, remember
from .._decode.checks import check_decode
from .._decode.ops import Options as DecodeOptions
from ..api import paged_attention
from ._flash_conventions import as_flash_lse, as_softcap, as_window, hides_later_keys


class _Tensors(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    cache_seqlens: Tensor
    leftpad: Tensor | None
    table: Tensor | None


class _Options(NamedTuple):
    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    interleaved: bool
    return_lse: bool


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches, and return `paged_attention` of `q` `[B, Sq, HQ, D]`. There is no gradient.

    Args:
        k_cache: `[rows, Tmax, H, D]`, or with `block_table` `[pages, P, H, D]`, where P is a power of two.
        k: `[B, new tokens, H, D]`. A token that has no place in the cache, for its position or its page, is dropped.
        rotary_cos: `[positions, R / 2]`. It rotates the first R features of `k` and `q`, from position `cache_seqlens`
            on. Without `causal` or a window, all the queries stand at that position.
        cache_seqlens: Each request's tokens before this call, left padding included. `None` is a full cache.
        cache_batch_idx: `[B]`, each request's row of the caches. By default request b has row b.
        cache_leftpad: `[B]`, the first token that is seen.
        num_splits: A hint that is not needed, since the keys are split on the GPU, by their real lengths.
        return_softmax_lse: Also return the log-sum-exp, `[B, HQ, Sq]`.
    """
    if alibi_slopes is not None:
        raise NotImplementedError("padded_attn takes alibi_slopes in flash_attn_func, but not with a cache")
    check_int("num_splits", num_splits, 0)
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, x)
        check_shape(name, x, "B or pages, tokens, heads, D", (None, None, None, None))
    batch, table = q.shape[0], _as_table(block_table, cache_batch_idx, q)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k and v need cache_seqlens, which says where they go")
        cache_seqlens = capacity(k_cache, table)
    if isinstance(cache_seqlens, (int, SymInt)):
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int64)

    window = as_window(window_size)
    causal = hides_later_keys(causal, window)
    tensors = _Tensors(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_leftpad, table)
    options = _Options(softmax_scale, causal, window, as_softcap(softcap), rotary_interleaved, return_softmax_lse)
    # `paged_attention` would refuse too late, after the write. Its checks are slow, so their verdict is remembered.
    key, call = find_call(flash_attn_with_kvcache, tensors, options)
    if call is None:
        _check(tensors, options)
        call = remember(key, _step)
    # Autocast would convert the whole cache in every call. FlashAttention does not heed it either.
    with without_autocast(q.device) if in_any_autocast() else nullcontext():
        results = call(tensors, options)
    return results if return_softmax_lse else results[0]


def _as_table(block_table: Tensor | None, cache_batch_idx: Tensor | None, q: Tensor) -> Tensor | None:
    """A row of an unpaged cache is a request's only page."""
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("block_table and cache_batch_idx both say where a request's cache is; pass only one")
        check_tensor("cache_batch_idx", cache_batch_idx, INDICES, q.device)
        check_shape("cache_batch_idx", cache_batch_idx, "B", (q.shape[0],))
        return cache_batch_idx[:, None]
    if block_table is not None:
        check_tensor("block_table", block_table)
        check_shape("block_table", block_table, "B, pages of a request", (q.shape[0], None))
    return block_table


def _check(tensors: _Tensors, options: _Options) -> None:
    """All but what `append` checks before it writes."""
    q, k_cache, v_cache, k, v, cos, sin, cache_seqlens, leftpad, table = tensors
    if q.shape[1] > 1 and options.window is not None and not options.causal:
        raise NotImplementedError("with a cache and several queries, padded_attn takes a window_size only if causal")
    check_flag("rotary_interleaved", options.interleaved)
    check_flag("return_softmax_lse", options.return_lse)
    if leftpad is not None:
        check_tensor("cache_leftpad", leftpad, INDICES, q.device)
        check_shape("cache_leftpad", leftpad, "B", (q.shape[0],))
    step = Step(q, k_cache, v_cache, None, cache_seqlens, leftpad, table, None)
    check_decode(step, None, DecodeOptions(options.scale, None, options.softcap))
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if cos is None and sin is None:
        return
    if cos is None or sin is None or k is None:
        raise ValueError("rotary_cos and rotary_sin must be given together, and with k and v")
    check_tensor("k", k, (q.dtype,), q.device)
    check_shape("k", k, "B, new tokens, H, D", (q.shape[0], None, None, q.shape[3]))
    check_tensor("rotary_cos", cos, FLOATS, q.device)
    check_shape("rotary_cos", cos, "positions, R / 2", (None, None))
    check_tensor("rotary_sin", sin, FLOATS, q.device)
    check_shape("rotary_sin", sin, "positions, R / 2", tuple(cos.shape))
    positions, pairs = max(capacity(k_cache, table), 1), q.shape[3] // 2
    if cos.shape[0] < positions or cos.shape[1] > pairs:
        raise ValueError(
            f"rotary_cos must have at least {positions} positions, to cover the cache, and at most {pairs} columns, "
            f"got {list(cos.shape)}"
        )


def _step(tensors: _Tensors, options: _Options) -> tuple[Tensor, ...]:
    q, k_cache, v_cache, k, v, cos, sin, lengths, leftpad, table = tensors
    queries, key_heads = q.shape[1], k_cache.shape[2]
    if k is not None and v is not None:
        if cos is not None and sin is not None:
            q = _rotate(q, cos, sin, lengths, queries if options.causal else 1, options.interleaved)
            k = _rotate(k, cos, sin, lengths, k.shape[1], options.interleaved)
        append(k, v, k_cache, v_cache, lengths, table)
        lengths = lengths + k.shape[1]
    # Queries that all see every key are as many more heads of one query, which stands at the last key.
    folds = queries > 1 and not options.causal and key_heads > 0
    if folds:
        q = q.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(1, 3)[:, None]
    out, lse = paged_attention(
        *(q, k_cache, v_cache, table, lengths),
        scale=options.scale,
        window=options.window,
        softcap=options.softcap,
        seq_start=leftpad,
        return_lse=True,
    )
    if folds:
        out, lse = _unfold(out, key_heads, queries), _unfold(lse, key_heads, queries)
    return (out, as_flash_lse(lse)) if options.return_lse else (out,)


def _unfold(result: Tensor, key_heads: int, queries: int) -> Tensor:
    return result[:, 0].unflatten(1, (key_heads, queries, -1)).transpose(1, 2).flatten(2, 3).contiguous()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, first: Tensor, count: int, interleaved: bool) -> Tensor:
    """The tokens stand at `count` positions from `first` on, so with 1 they share it."""
    # The tables cover the cache, so only a position that has no place in it is moved.
    positions = (first[:, None] + torch.arange(count, device=x.device)).clamp(0, cos.shape[0] - 1)
    exact, pairs = torch.promote_types(x.dtype, torch.float32), cos.shape[1]
    cos, sin = cos[positions][:, :, None].to(exact), sin[positions][:, :, None].to(exact)
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)
