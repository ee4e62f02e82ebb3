"""The specification, in plain PyTorch. It runs on any device, accepts float64, and holds a Tq x Tk matrix."""

from itertools import pairwise

import torch
from torch import Tensor

from ._attention.checks import check_attention
from ._attention.ops import Options
from ._attention.reference_pruning import count_tiles
from ._common.attention.decode.reference import as_batch, as_given, live_keys, unpaged
from ._common.attention.decode.step import Step
from ._common.attention.heads import autocast, resolve_scale, without_autocast
from ._decode.checks import check_count_forgotten, check_decode
from ._decode.ops import ForgettingOptions
from ._decode.ops import Options as DecodeOptions

__all__ = ["count_forgotten", "forgetting_attn_decode", "parallel_forgetting_attn", "pruned_share"]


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
    return _attend(q, k, v, g, visible[:, None], resolve_scale(scale, q))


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
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    """See `forgetting_attn_decode` in the package. With `cu_seqlens_q` it holds a matrix for each request."""
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    step = Step(q, k_cache, v_cache, g_cache, cache_seqlens, seq_start, block_table, cu_seqlens_q)
    check_decode(step, DecodeOptions(scale, window_size))
    q, visible = as_batch(step, window_size)
    k, v, g = (unpaged(cache, block_table) for cache in (k_cache, v_cache, g_cache))
    return as_given(step, _attend(q, k, v, g, visible, resolve_scale(scale, q)), 0)


def count_forgotten(
    g_cache: Tensor,
    cache_seqlens: Tensor,
    logit_bound: float,
    key_heads: int,
    *,
    seq_start: Tensor | None = None,
    block_table: Tensor | None = None,
    prune_tol: float = 2**-24,
) -> Tensor:
    """See `count_forgotten` in the package. The kernel rounds towards keeping, and so may count a few keys fewer."""
    options = ForgettingOptions(logit_bound, key_heads, prune_tol)
    check_count_forgotten(g_cache, cache_seqlens, seq_start, block_table, options)
    gates = unpaged(g_cache, block_table).double().mT.unflatten(1, (key_heads, g_cache.shape[2] // key_heads))
    live = live_keys(g_cache, cache_seqlens, seq_start, block_table)[:, :, None]
    sums, counts = gates.where(live, 0).flip(-1).cumsum(-1).flip(-1), torch.arange(gates.shape[3], device=gates.device)
    # As logarithms, since a large bound would overflow.
    forgotten = 2 * logit_bound + sums + counts.double().log() < sums.new_tensor(prune_tol).log()
    found = counts.where(forgotten & (counts < cache_seqlens[:, None, None, None]), 0)
    result = torch.nn.functional.pad(found, (1, 0)).amax(3).amin(2)
    if seq_start is not None:
        result = result.maximum((seq_start[:, None] if seq_start.ndim == 1 else seq_start).clamp(max=gates.shape[3]))
    return result.int()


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
    """`visible` is `[B or 1, H or 1, Tq, Tk]`. A gate counts for the queries that see its token."""
    dtype, exact = q.dtype, torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // max(k.shape[2], 1)
    # Tokens that take no part may hold NaN, which a weight of zero would not remove.
    k, v = (x.to(exact).where(visible.any(2).mT[..., None], 0).repeat_interleave(group, 2) for x in (k, v))
    visible = visible if visible.shape[1] == 1 else visible.repeat_interleave(group, 1)
    q = q.to(exact).where(visible.any(3).mT[..., None], 0)

    # Each row sums its own gates back from the diagonal. A difference of two running sums would cancel.
    next_gate = g.to(exact).transpose(1, 2).roll(-1, -1)[:, :, None]
    has_next = torch.cat((visible[..., 1:], torch.zeros_like(visible[..., :1])), -1)
    decay = next_gate.where(has_next, 0).flip(-1).cumsum(-1).flip(-1)

    with without_autocast(q.device):
        logits = torch.einsum("bihd,bjhd->bhij", q, k) * scale + decay
        weights = logits.masked_fill(~visible, -torch.inf).where(visible.any(-1, keepdim=True), 0).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights.where(visible, 0), v).to(dtype).contiguous()
