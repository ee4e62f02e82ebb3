"""The rotation of any form, in plain PyTorch."""

import torch
from torch import Tensor

from .form import Form


def rotate(x: Tensor, cos: Tensor, sin: Tensor, form: Form) -> Tensor:
    """Rotate the leading features of x, by tables that broadcast against it."""
    if form.per_pair:
        cos, sin = (table.repeat_interleave(2, -1) if form.interleaved else table.tile(2) for table in (cos, sin))
    width, dtype = cos.shape[-1], torch.promote_types(x.dtype, cos.dtype)
    head = x[..., :width].to(torch.promote_types(dtype, torch.float32) if form.round_once else dtype)
    if form.interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., width // 2 :], head[..., : width // 2]), -1)
    return torch.cat(((head * cos + turned * sin).to(x.dtype), x[..., width:]), -1)
