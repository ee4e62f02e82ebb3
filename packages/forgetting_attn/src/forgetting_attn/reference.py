"""The specification, in plain PyTorch. It runs on any device, accepts float64, and holds a Tq x Tk matrix."""

import torch
from torch import Tensor

from . import _checks
from ._heads import autocast, resolve_scale, without_autocast

__all__ = ["parallel_forgetting_attn"]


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
    _checks.check_attention(q, k, v, g, scale, window_size, cu_seqlens, seq_start, prune_tol)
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
