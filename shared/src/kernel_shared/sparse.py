"""Inputs of sparse attention, for its tests, its soak and its benchmarks."""

import torch
from torch import Tensor


def selection(pool: Tensor, queries: int, picks: int) -> tuple[Tensor, Tensor]:
    """The pool with NaN in every row that no query selects, and the indices.

    Some are repeated, and some lie outside the pool on either side. The last query has no other.
    """
    keys = len(pool)
    indices = torch.randint(-(keys // 8) - 1, keys + keys // 8 + 1, (queries, picks), device=pool.device)
    indices[-1:] = -1
    selected = torch.isin(torch.arange(keys, device=pool.device), indices)
    return pool.where(selected[:, None], torch.nan), indices


def fp8_cache(rows: Tensor) -> Tensor:
    """`[..., 576]` as the engines store it, in 656 bytes."""
    groups = rows[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1) / 448
    parts = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales, rows[..., 512:].bfloat16()
    return torch.cat([part.view(torch.uint8) for part in parts], -1)
