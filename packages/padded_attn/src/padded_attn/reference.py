"""The specification, in plain PyTorch. It runs on any device, accepts float64, and holds an Sq x Sk matrix."""

import torch
from torch import Tensor

from ._attention import checks
from ._attention.dropout import draw_factors
from ._attention.inputs import Inputs, Options
from ._common.attention.decode.reference import as_batch, as_given, unpaged
from ._common.attention.decode.step import Step
from ._common.attention.heads import autocast, resolve_scale, without_autocast
from ._decode.checks import check_decode
from ._decode.ops import Options as DecodeOptions

__all__ = ["packed_attention", "padded_attention", "paged_attention"]

# So a mask made with `torch.finfo(dtype).min` hides in bf16 and float32, as one made with -inf does.
_HIDING_BIAS = -2.08e38


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `padded_attention` in the package."""
    q, k, v = autocast(q, k, v)
    options = Options(causal, scale, return_lse, None, False, *checks.split_window(window), softcap, dropout_p)
    inputs = Inputs(q, k, v, key_mask, query_mask, sinks, bias, segment_ids)
    checks.check_attention(inputs, options)
    queries, keys = q.shape[1], k.shape[1]
    visible = _in_window(torch.arange(queries, device=q.device) + (keys - queries), keys, options)[None]
    if key_mask is not None:
        visible = visible & (key_mask.flatten(1) != 0)[:, None, :]
    if segment_ids is not None:
        visible = visible & (segment_ids[:, :, None] == segment_ids[:, None, :])
    out, lse = _attend(inputs, visible, options)
    return (out, lse) if return_lse else out


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `packed_attention` in the package."""
    q, k, v = autocast(q, k, v)
    options = Options(causal, scale, return_lse, None, False, *checks.split_window(window), softcap, dropout_p)
    checks.check_attention(checks.packed_inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks), options)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    rows, columns = (torch.arange(x.shape[0], device=q.device) for x in (q, k))
    # For each token, the number of the boundary that ends its sequence.
    row_ends, column_ends = (rows[:, None] >= cu_seqlens_q).sum(1), (columns[:, None] >= cu_seqlens_k).sum(1)
    inside = (row_ends > 0) & (row_ends < cu_seqlens_q.shape[0])
    positions = rows + (cu_seqlens_k - cu_seqlens_q)[row_ends.where(inside, 0)]
    visible = _in_window(positions, k.shape[0], options) & (row_ends[:, None] == column_ends)
    out, lse = _attend(Inputs(q[None], k[None], v[None], None, inside[None], sinks), visible[None], options)
    return (out[0], lse[0]) if return_lse else out[0]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_start: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `paged_attention` in the package. With `cu_seqlens_q` it holds a matrix for each request."""
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    left, right = checks.split_window(window)
    step = Step(q, k_cache, v_cache, None, cache_seqlens, seq_start, block_table, cu_seqlens_q)
    check_decode(step, sinks, DecodeOptions(scale, left, softcap, right, return_lse))
    q, visible = as_batch(step, None if left is None else left + 1)
    # With a start for each key head, the rest of what is visible goes in as a mask.
    of_heads = visible.repeat_interleave(q.shape[2] // max(visible.shape[1], 1), 1) if visible.shape[1] > 1 else None
    k, v = (unpaged(x, block_table).where(visible.any(2).mT[..., None], 0) for x in (k_cache, v_cache))
    inputs = Inputs(q, k, v, sinks=None if sinks is None else sinks.detach(), bias=of_heads)
    out, lse = _attend(inputs, visible.any(1), Options(True, scale, softcap=softcap))
    out, lse = as_given(step, out, 0), as_given(step, lse, -torch.inf)
    return (out, lse) if return_lse else out


def _in_window(positions: Tensor, keys: int, options: Options) -> Tensor:
    """`[Sq, Sk]`, for queries that stand at `positions` among the keys."""
    ahead = torch.arange(keys, device=positions.device) - positions[:, None]
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if options.left is not None:
        visible = visible & (ahead >= -options.left)
    if options.causal or options.right is not None:
        visible = visible & (ahead <= (0 if options.causal else options.right or 0))
    return visible


def _attend(inputs: Inputs, visible: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """`visible` is `[B, Sq, Sk]`, and stands for all but the query mask and the bias."""
    q, k, v = inputs[:3]
    dtype, exact, group = q.dtype, torch.promote_types(q.dtype, torch.float32), q.shape[2] // max(k.shape[2], 1)
    real = q.new_ones((), dtype=torch.bool) if inputs.query_mask is None else (inputs.query_mask != 0)[:, :, None]
    visible = visible & real
    # Tokens that take no part may hold NaN, which a weight of zero would not remove.
    q = q.to(exact).where(visible.any(2)[..., None, None], 0)
    k, v = (x.to(exact).where(visible.any(1)[..., None, None], 0).repeat_interleave(group, 2) for x in (k, v))
    with without_autocast(q.device):
        logits, visible = torch.einsum("bihd,bjhd->bihj", q, k) * resolve_scale(options.scale, q), visible[:, :, None]
        if options.softcap is not None:
            logits = options.softcap * torch.tanh(logits / options.softcap)
        if inputs.bias is not None:
            bias = inputs.bias[(None,) * (4 - inputs.bias.ndim)].transpose(1, 2)
            if bias.dtype == torch.bool:
                visible = visible & bias
            else:
                logits, visible = logits + bias.to(exact), visible & ~(bias.to(exact) < _HIDING_BIAS)
        logits = logits.masked_fill(~visible, -torch.inf)
        if inputs.sinks is not None:
            sinks = inputs.sinks.to(exact).expand(logits.shape[:3]).where(real, -torch.inf)
            logits = torch.cat([logits, sinks[..., None]], -1)
        live = (logits != -torch.inf).any(-1, keepdim=True)
        logits = logits.where(live, 0)
        weights = logits.softmax(-1)[..., : k.shape[1]]
        if options.dropout_p != 0:
            weights = weights * draw_factors(q, k, options.dropout_p)
        out = torch.einsum("bihj,bjhd->bihd", weights, v).where(live & visible.any(-1, keepdim=True), 0)
        return out.to(dtype).contiguous(), logits.logsumexp(-1).where(live[..., 0], -torch.inf).contiguous()
