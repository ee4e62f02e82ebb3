"""The int32 memory that one launch prepares for a call's other kernels: a schedule, and the masks' tile lists."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .._common.attention.config import RESIDENT_TOKENS, Problem
from .._common.attention.early_start import launch_early
from .._common.attention.schedule import MARKS
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import ceil_div, round_up
from .kernels.tile_lists import LIST_FIELDS, Listing, Mask, tile_lists_kernel

_TILE_SIZES = (16, 32, 64, 128)
"""All that a tile table can have."""


class Workspace(NamedTuple):
    memory: Tensor
    """It starts with the schedule."""
    key_lists: dict[int, Tensor]
    query_lists: dict[int, Tensor]
    """By the size of the tiles. Empty without a mask."""


def make_workspace(
    recorder: Recorder,
    problem: Problem,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    *,
    tile: int | None = None,
    filled: Tensor | None = None,
) -> Workspace:
    """Without a `tile`, it has lists for every size of tile, and so serves a backward pass whichever that selects.

    `filled` is the memory of an earlier workspace for the same problem.
    """
    size = schedule_size = MARKS.value + problem.batch * problem.heads * ceil_div(problem.queries, RESIDENT_TOKENS)
    tiles = _TILE_SIZES if tile is None else (tile,)
    starts: list[dict[int, int]] = [{}, {}]
    for side, mask, length in zip(starts, (key_mask, query_mask), (problem.keys, problem.queries), strict=True):
        for each in () if mask is None else tiles:
            side[each] = round_up(size, ALIGNMENT // torch.int32.itemsize)
            size = side[each] + problem.batch * LIST_FIELDS.value * (ceil_div(length, each) + 1)
    memory = recorder.empty((size,), torch.int32) if filled is None else filled
    lists = [{tile: memory[start:] for tile, start in side.items()} for side in starts]
    if filled is None:
        of_keys, of_queries = (
            tuple([Listing(mask, each, tl.constexpr(tile)) for tile, each in side.items() if mask is not None])
            for mask, side in zip(map(as_mask, (key_mask, query_mask)), lists, strict=True)
        )
        grid = (problem.batch, max(len(of_keys) + len(of_queries), 1))
        sizes = (problem.keys, problem.queries, memory, schedule_size)
        launch_early(
            recorder, tile_lists_kernel, grid, of_keys, of_queries, *sizes, num_warps=8, enable_fp_fusion=False
        )
    return Workspace(memory, *lists)


def as_mask(mask: Tensor | None) -> Mask | None:
    """From `[B, S]` or `[B, 1, 1, S]`."""
    return None if mask is None else Mask(mask, mask.stride(0) * 16, mask.stride(-1))
