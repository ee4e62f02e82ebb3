"""The pruning rule of `kernels/prune.py` for one sequence, in float64 and natural logarithms."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .workspace import BLOCK


def count_tiles(q: Tensor, k: Tensor, g: Tensor, window: int, prune_tol: float) -> tuple[Tensor, Tensor]:
    """The tiles that each head skips, and those that it sees. Takes scaled `q [HQ, Tq, K]`, `k [HQ, Tk, K]`, `g`."""
    keys = k.shape[1]
    blocks = torch.arange(math.ceil(keys / BLOCK), device=q.device)
    distance = blocks[:, None] - blocks
    has_queries = blocks >= (keys - q.shape[1]) // BLOCK
    visible = has_queries[:, None] & (distance >= 0) & ((distance - 1) * BLOCK + 1 < window)
    kept = visible.expand(len(q), -1, -1)
    if prune_tol > 0 and min(window, keys) > 2 * BLOCK:
        in_window = (distance >= 0) & (distance <= math.ceil(window / BLOCK))
        needed = in_window & ~_is_negligible(q, k, g, distance, prune_tol)
        # A tile is also kept if a later query block needs it or an earlier key block.
        kept = kept & (needed.cumsum(2).flip(1).cumsum(1).flip(1) > 0)
    return visible.sum() - kept.sum((1, 2)), visible.sum()


def _is_negligible(q: Tensor, k: Tensor, g: Tensor, distance: Tensor, prune_tol: float) -> Tensor:
    """`[HQ, query block, key block]`"""
    keys = k.shape[1]
    first_query = keys - q.shape[1]

    def in_blocks(values: Tensor, first: int, filler: float) -> Tensor:
        return pad(values, (first, -keys % BLOCK), value=filler).unflatten(1, (-1, BLOCK))

    prefix = in_blocks(g[:, 1:].clamp(min=-(2.0**20)), 1, 0).cumsum(2)
    totals = prefix[..., -1]
    key_mass = (totals[..., None] - prefix).logsumexp(2)
    key_norm = in_blocks(k.norm(dim=2), 0, 0).amax(2)
    query_norm = in_blocks(q.norm(dim=2), first_query, 0).amax(2)
    slack = (prefix - in_blocks((q * k[:, first_query:]).sum(2), first_query, math.inf)).amax(2)
    running = totals.cumsum(1)
    between = (running - totals)[:, :, None] - running[:, None]

    bound = query_norm[:, :, None] * key_norm[:, None] + slack[:, :, None] + between + key_mass[:, None]
    allowance = math.log(prune_tol) - (distance * (distance + 1)).double().log()
    forgets_enough = totals.clamp(max=0).sum(1) < math.log(prune_tol)
    return (bound < allowance) & (distance > 0) & forgets_enough[:, None, None]
