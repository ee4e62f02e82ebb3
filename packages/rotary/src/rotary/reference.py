"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

import torch
from torch import Tensor

from ._norm.checks import check_norm
from ._rotate import checks
from ._rotate.form import Form
from ._rotate.formula import rotate

__all__ = ["apply_rotary_pos_emb", "rms_norm_rotary", "rotary_embedding"]


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """See `apply_rotary_pos_emb` in the package. Here the tables get gradients too."""
    checks.check_rotation(q, k, cos, sin, q_embed, k_embed, complex_mode)
    cos, sin = (checks.as_batched(table, q).unsqueeze(-2) for table in (cos, sin))
    if q.ndim == 3:
        cos, sin = cos[0], sin[0]
    form = Form(interleaved=complex_mode, per_pair=complex_mode)
    # Both are computed before either is stored, since an output may overlap the other input.
    q_rotated = rotate(q, cos, sin, form)
    k_rotated = None if k is None else rotate(k, cos, sin, form)
    if q_embed is not None:
        q_rotated = q_embed.copy_(q_rotated)
    if k_embed is not None and k_rotated is not None:
        k_rotated = k_embed.copy_(k_rotated)
    return q_rotated, k_rotated


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """See `rotary_embedding` in the package. Here the cache gets a gradient too."""
    q, k = checks.checked_heads(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse)
    if cos_sin_cache.numel() == 0:
        return
    known = (positions >= 0) & (positions < cos_sin_cache.shape[0])
    cos, sin = cos_sin_cache[positions.where(known, 0)].unsqueeze(-2).chunk(2, -1)
    form = Form(interleaved=not is_neox, per_pair=True)
    sin = -sin if inverse else sin
    states = [x[..., rope_dim_offset:] for x in (q, k) if x is not None]
    # The cache's gradient needs the values that are about to be overwritten.
    results = [rotate(x.clone(), cos, sin, form).where(known[..., None, None], x) for x in states]
    for x, result in zip(states, results, strict=True):
        x.copy_(result)


def rms_norm_rotary(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    complex_mode: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """See `rms_norm_rotary` in the package. Here the tables get gradients too."""
    check_norm(q, k, q_weight, k_weight, cos, sin, eps, complex_mode)

    def norm_and_rotate(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
        return apply_rotary_pos_emb(normed, None, cos, sin, complex_mode=complex_mode)[0].to(x.dtype)

    return norm_and_rotate(q, q_weight), None if k is None or k_weight is None else norm_and_rotate(k, k_weight)
