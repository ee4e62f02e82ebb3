"""A decoding step as a padded batch, in plain PyTorch, for the packages' references."""

import torch
from torch import Tensor

from .step import Step


def unpaged(cache: Tensor, block_table: Tensor | None) -> Tensor:
    """`[B, Tmax, ...]`. A page outside the pool comes as zeros."""
    if block_table is None:
        return cache.detach()
    with_blank = torch.cat([cache.detach(), cache.new_zeros((1, *cache.shape[1:]))])
    return with_blank[block_table.where(_in_pool(cache, block_table), cache.shape[0])].flatten(1, 2)


def live_keys(cache: Tensor, cache_seqlens: Tensor, seq_start: Tensor | None, block_table: Tensor | None) -> Tensor:
    """`[B, H or 1, Tmax]`"""
    keys = torch.arange(capacity(cache, block_table), device=cache.device)
    live = keys < cache_seqlens[:, None, None]
    if seq_start is not None:
        live = live & (keys >= (seq_start[:, None] if seq_start.ndim == 1 else seq_start)[..., None])
    if block_table is not None:
        live = live & _in_pool(cache, block_table).repeat_interleave(cache.shape[1], 1)[:, None]
    return live


def capacity(cache: Tensor, block_table: Tensor | None) -> int:
    """The most keys that a request can have."""
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def as_batch(step: Step, window: int | None) -> tuple[Tensor, Tensor]:
    """q as `[B, Sq, HQ, K]`, and which keys each query sees, `[B, H or 1, Sq, Tmax]`.

    If q is packed, every request gets all of it, and the others' queries see nothing.
    """
    q, size = step.q.detach(), capacity(step.k_cache, step.block_table)
    tokens = torch.arange(q.shape[-3], device=q.device)
    stops = step.cache_seqlens.clamp(0, size)[:, None]
    if step.cu_seqlens_q is None:
        positions = stops - q.shape[1] + tokens
    else:
        q, starts = q.expand(stops.shape[0], *q.shape), step.cu_seqlens_q.clamp(0, q.shape[0])[:, None]
        positions = (stops - starts[1:] + tokens).where((tokens >= starts[:-1]) & (tokens < starts[1:]), -1)
    ages = positions[:, None, :, None] - torch.arange(size, device=q.device)
    visible = (ages >= 0) & live_keys(step.k_cache, step.cache_seqlens, step.seq_start, step.block_table)[:, :, None]
    return q, visible if window is None else visible & (ages < min(window, size))


def as_given(step: Step, result: Tensor, outside: float) -> Tensor:
    """Undoes `as_batch` for a result `[B, Sq, ...]`. Rows outside every request get the value `outside`."""
    if step.cu_seqlens_q is None:
        return result
    tokens = torch.arange(result.shape[1], device=result.device)
    passed = (tokens[:, None] >= step.cu_seqlens_q).sum(1)
    blank = result.new_full((1, *result.shape[1:]), outside)
    return torch.cat([blank, result, blank])[passed, tokens]


def _in_pool(cache: Tensor, block_table: Tensor) -> Tensor:
    return (block_table >= 0) & (block_table < cache.shape[0])
