"""The specification, in plain PyTorch. It runs on any device, accepts float64, and holds a Tq x Tk matrix."""

from itertools import pairwise

import torch
from torch import Tensor

from ._attention.checks import check_attention
from ._attention.ops import Options
from ._attention.reference_pruning import count_tiles
from ._common.attention.heads import autocast, resolve_scale, without_autocast
from ._decode.checks import check_decode
from ._decode.ops import Options as DecodeOptions

__all__ = ["forgetting_attn_decode", "parallel_forgetting_attn", "pruned_share"]


def parallel_forgetting_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    seq_start: Tensor | None = None,
    prune_tol: float = 2**-24,
) -> Tensor:
    """See `parallel_forgetting_attn` in the package. This one skips nothing, which meets every `prune_tol`."""
    q, k, v = autocast(q, k, v)
    check_attention(q, k, v, g, cu_seqlens, seq_start, Options(scale, window_size, prune_tol))
    keys = torch.arange(k.shape[1], device=q.device)
    queries = keys[k.shape[1] - q.shape[1] :]
    first_key = torch.zeros_like(queries)
    real = torch.ones_like(keys, dtype=torch.bool)[None]
    if cu_seqlens is not None:
        boundaries = cu_seqlens[:, None]
        first_key = boundaries.where(boundaries <= queries, 0).amax(0)
        real = real & (keys >= boundaries[0]) & (keys < boundaries[-1])
    if seq_start is not None:
        real = keys >= seq_start[:, None]
    if window_size is not None:
        first_key = first_key.maximum(queries - min(window_size, k.shape[1]) + 1)
    visible = (keys <= queries[:, None]) & (keys >= first_key[:, None]) & real[:, None] & real[:, queries, None]
    return _attend(q, k, v, g, visible, resolve_scale(scale, q))


def forgetting_attn_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    g_cache: Tensor,
    cache_seqlens: Tensor,
    scale: float | None = None,
    *,
    window_size: int | None = None,
    seq_start: Tensor | None = None,
) -> Tensor:
    """See `forgetting_attn_decode` in the package."""
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    check_decode(q, k_cache, v_cache, g_cache, cache_seqlens, seq_start, DecodeOptions(scale, window_size))
    capacity = k_cache.shape[1]
    keys = torch.arange(capacity, device=q.device)
    stop = cache_seqlens.clamp(0, capacity)[:, None]
    visible = keys < stop
    if seq_start is not None:
        visible = visible & (keys >= seq_start[:, None])
    if window_size is not None:
        visible = visible & (keys >= stop - min(window_size, capacity))
    q, k, v, g = (x.detach() for x in (q, k_cache, v_cache, g_cache))
    return _attend(q, k, v, g, visible[:, None], resolve_scale(scale, q))


def pruned_share(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    seq_start: Tensor | None = None,
    prune_tol: float = 2**-24,
) -> Tensor:
    """See `pruned_share` in the package. This one reads `cu_seqlens` and `seq_start` on the host."""
    q, k = autocast(q, k)
    check_attention(q, k, k, g, cu_seqlens, seq_start, Options(scale, window_size, prune_tol))
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    skipped, visible = q.new_zeros((2, batch, heads), dtype=torch.float32)
    if q.numel() == 0:
        return skipped
    q = q.double() * resolve_scale(scale, q)
    k = k.repeat_interleave(heads // k.shape[2], 2)
    q, k, g = (x.detach().double().transpose(1, 2) for x in (q, k, g))
    window = keys if window_size is None else min(window_size, keys)
    for row in range(batch):
        boundaries = [0 if seq_start is None else int(seq_start[row]), keys]
        if cu_seqlens is not None:
            boundaries = cu_seqlens.tolist()
        for start, stop in pairwise([min(max(boundary, 0), keys) for boundary in boundaries]):
            if start < stop:
                own_q = q[row, :, max(start - keys + queries, 0) : stop - keys + queries]
                counts = count_tiles(own_q, k[row, :, start:stop], g[row, :, start:stop], window, prune_tol)
                skipped[row] += counts[0]
                visible[row] += counts[1]
    return skipped / visible.clamp(min=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, g: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`visible [B or 1, Tq, Tk]` holds one run of keys for each query, which ends at the query's own key."""
    dtype, exact = q.dtype, torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // max(k.shape[2], 1)
    # Tokens that take no part may hold NaN, which a weight of zero would not remove.
    q = q.to(exact).where(visible.any(2)[..., None, None], 0)
    k, v = (x.to(exact).where(visible.any(1)[..., None, None], 0).repeat_interleave(group, 2) for x in (k, v))
    visible = visible[:, None]

    # Each row sums its own gates back from the diagonal. A difference of two running sums would cancel.
    next_gate = g.to(exact).transpose(1, 2).roll(-1, -1)[:, :, None]
    has_next = visible & torch.cat((visible[..., 1:], torch.zeros_like(visible[..., :1])), -1)
    decay = next_gate.where(has_next, 0).flip(-1).cumsum(-1).flip(-1)

    with without_autocast(q.device):
        logits = torch.einsum("bihd,bjhd->bhij", q, k) * scale + decay
        weights = logits.masked_fill(~visible, -torch.inf).where(visible.any(-1, keepdim=True), 0).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights.where(visible, 0), v).to(dtype).contiguous()
