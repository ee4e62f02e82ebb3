"""The rotary embedding in plain PyTorch, for the reference and for whatever needs its gradient."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate as many pairs of x's first features as `cos` has columns. Every feature keeps its place."""
    pairs = cos.shape[-1]
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    rotated = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
    return torch.cat((rotated.flatten(-2).to(x.dtype), x[..., 2 * pairs :]), -1)
