"""The specification, in plain PyTorch. It runs on any device, accepts float64, and holds an Sq x Sk matrix."""

import torch
from torch import Tensor

from ._attention import checks
from ._attention.ops import Options
from ._common.attention.heads import autocast, resolve_scale, without_autocast

__all__ = ["padded_attention"]


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `padded_attention` in the package."""
    q, k, v = autocast(q, k, v)
    checks.check_attention(q, k, v, key_mask, query_mask, Options(causal, scale, return_lse))
    key_mask = None if key_mask is None else key_mask.flatten(1)
    queries, keys = q.shape[1], k.shape[1]
    visible = torch.ones(1, queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(keys - queries)
    if key_mask is not None:
        visible = visible & (key_mask != 0)[:, None, :]
    if query_mask is not None:
        visible = visible & (query_mask != 0)[:, :, None]

    dtype, exact, scale = q.dtype, torch.promote_types(q.dtype, torch.float32), resolve_scale(scale, q)
    group = q.shape[2] // max(k.shape[2], 1)
    sees, seen = visible.any(2)[..., None], visible.any(1)[..., None]
    # Tokens that take no part may hold NaN, which a weight of zero would not remove.
    q = q.to(exact).where(sees[..., None], 0)
    k, v = (x.to(exact).where(seen[..., None], 0).repeat_interleave(group, 2) for x in (k, v))
    with without_autocast(q.device):
        logits = torch.einsum("bihd,bjhd->bihj", q, k) * scale
        logits = logits.masked_fill(~visible[:, :, None], -torch.inf).where(sees[..., None], 0)
        out = torch.einsum("bihj,bjhd->bihd", logits.softmax(-1), v).where(sees[..., None], 0).to(dtype).contiguous()
        return (out, logits.logsumexp(-1).where(sees, -torch.inf).contiguous()) if return_lse else out
