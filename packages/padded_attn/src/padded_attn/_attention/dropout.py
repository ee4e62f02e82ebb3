"""Which weights dropout keeps.

A call draws its *noise* from PyTorch's generator: a random int32 for each key, and one for each query of each head.
A weight is kept if the product of its two, each made odd, reaches a threshold modulo 2^32. Along any row or column
those products are independent and uniform. It takes one multiplication, in either pass and any layout of a tile.
"""

import torch
from torch import Tensor

from .._common.sizes import round_up

_LARGEST_TILE = 128


def noise_lengths(queries: int, keys: int) -> tuple[int, int]:
    """A batch row has the keys' noise, and then each head's. All are padded, so that kernels read without a mask."""
    return round_up(queries, _LARGEST_TILE), round_up(keys, _LARGEST_TILE)


def draw_noise(q: Tensor, k: Tensor) -> Tensor:
    batch, queries, heads, _ = q.shape
    of_head, of_keys = noise_lengths(queries, k.shape[1])
    return torch.randint(-(2**31), 2**31 - 1, (batch, of_keys + heads * of_head), dtype=torch.int32, device=q.device)


def threshold(dropout_p: float) -> int:
    """Its last two bits are set, or Triton would compile anew for a 1 or a multiple of 16."""
    return min(int(dropout_p * 2**32), 2**32 - 1) - 2**31 | 3


def rescale(dropout_p: float) -> float:
    return 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def draw_factors(q: Tensor, k: Tensor, dropout_p: float) -> Tensor:
    """What the kernels would multiply the weights by, as `[B, Sq, HQ, Sk]` in q's dtype."""
    batch, queries, heads, keys = *q.shape[:3], k.shape[1]
    of_head, of_keys = noise_lengths(queries, keys)
    noise = draw_noise(q, k).long() | 1
    rows = noise[:, of_keys:].reshape(batch, heads, of_head)[:, :, :queries].mT
    products = (rows[..., None] * noise[:, None, None, :keys] + 2**31) % 2**32 - 2**31
    return (products >= threshold(dropout_p)).to(q.dtype) * rescale(dropout_p)
