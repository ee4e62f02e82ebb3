"""What the launches of both passes have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention import pipelines
from .._common.attention.pipelines import RESIDENT_TOKENS
from .._common.attention.views import ceil_div
from . import tuning
from .kernels.tile_lists import PLAN_FIELDS, plan_kernel

_PLAN_TOKENS = 4096
"""How much of a mask's row is sorted in one step."""


class Problem(NamedTuple):
    """The sizes that every attention kernel takes, in the order of their parameters."""

    batch_heads: int
    heads: int
    group: int
    queries: int
    keys: int
    reach: int
    """Query i sees the keys up to i + reach."""
    scale: float


def describe(q: Tensor, k: Tensor, causal: bool, scale: float) -> Problem:
    batch, queries, heads, _ = q.shape
    _, keys, k_heads, _ = k.shape
    reach = keys - queries if causal else keys + RESIDENT_TOKENS
    return Problem(batch * heads, heads, heads // k_heads, queries, keys, reach, scale)


def tuning_shape(problem: Problem, *tensors: Tensor) -> pipelines.Shape:
    shape = pipelines.shape_of(*tensors)
    return shape if problem.scale > 0 else shape._replace(can_pipeline=False)


def launch_options(tiles: tuning.Tiles, *, fuses: bool = True) -> dict[str, Any]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": fuses}


def mask_argument(mask: Tensor | None) -> tuple[Tensor, int, int] | None:
    # Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, so this one always is a multiple.
    return None if mask is None else (mask, mask.stride(0) * 16, mask.stride(-1))


def make_plan(mask: Tensor | None, tile: int) -> Tensor | None:
    """Sort the mask's tiles, unless there are too few to be worth a launch."""
    if mask is None or mask.shape[1] <= 2 * tile:
        return None
    batch, length = mask.shape
    plan = mask.new_empty((batch, PLAN_FIELDS.value, ceil_div(length, tile) + 1), dtype=torch.int32)
    plan_kernel[(batch,)](
        mask_argument(mask), plan, length, tile, _PLAN_TOKENS // tile, num_warps=8, enable_fp_fusion=False
    )
    return plan
