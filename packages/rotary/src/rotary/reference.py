"""The specification, in plain PyTorch. It runs on any device and accepts float64."""

import torch
from torch import Tensor

from . import _checks

__all__ = ["apply_rotary_pos_emb"]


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
    _checks.check_rotation(q, k, cos, sin, q_embed, k_embed, complex_mode)
    cos, sin = (_checks.as_batched(table, q).unsqueeze(-2) for table in (cos, sin))
    if q.ndim == 3:
        cos, sin = cos[0], sin[0]
    # Both are computed before either is stored, since an output may overlap the other input.
    q_rotated = _rotate(q, cos, sin, complex_mode)
    k_rotated = None if k is None else _rotate(k, cos, sin, complex_mode)
    if q_embed is not None:
        q_rotated = q_embed.copy_(q_rotated)
    if k_embed is not None and k_rotated is not None:
        k_rotated = k_embed.copy_(k_rotated)
    return q_rotated, k_rotated


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, complex_mode: bool) -> Tensor:
    if complex_mode:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    width = cos.shape[-1]
    head = x[..., :width].to(torch.promote_types(x.dtype, cos.dtype))
    if complex_mode:
        turned = torch.stack((-head[..., 1::2], head[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., width // 2 :], head[..., : width // 2]), -1)
    return torch.cat(((head * cos + turned * sin).to(x.dtype), x[..., width:]), -1)
