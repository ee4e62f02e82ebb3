"""What the launches of the forward and backward passes have in common."""

from typing import Any, NamedTuple

from torch import Tensor

from . import tuning
from .workspace import BLOCK

GATE_HEADS = 4
"""Heads that one program of the gate kernels takes."""


class Problem(NamedTuple):
    """The sizes that every attention kernel takes, in the order of their parameters."""

    batch_heads: int
    heads: int
    group: int
    slots: int
    first_query: int
    window: int
    scale: float


def describe(q: Tensor, k: Tensor, plan: Tensor, scale: float, window_size: int | None) -> Problem:
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    window = keys if window_size is None else min(window_size, keys)
    return Problem(batch * heads, heads, heads // k.shape[2], plan.shape[1], keys - queries, window, scale)


def launch_options(tiles: tuning.Tiles) -> dict[str, Any]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}


def query_blocks(problem: Problem) -> int:
    return problem.batch_heads * (problem.slots - problem.first_query // BLOCK)
