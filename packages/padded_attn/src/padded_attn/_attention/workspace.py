"""The int32 memory that is prepared for a call's other kernels: a schedule, tile lists and segment tables."""

from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .._common.attention.config import RESIDENT_TOKENS, Problem
from .._common.attention.early_start import launch_early
from .._common.attention.schedule import MARKS
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import ceil_div, round_up
from .inputs import Inputs
from .kernels import segments
from .kernels.tile_lists import LIST_FIELDS, Listing, Mask, tile_lists_kernel

_TILE_SIZES = (16, 32, 64, 128)
"""All that a tile table can have."""
_ALIGNED_WORDS = ALIGNMENT // torch.int32.itemsize


class Workspace(NamedTuple):
    memory: Tensor
    """It starts with the schedule."""
    key_lists: dict[int, Tensor]
    query_lists: dict[int, Tensor]
    """By the size of the tiles. Empty without a mask."""
    query_segments: Tensor | None
    key_segments: Tensor | None


def make_workspace(
    recorder: Recorder,
    problem: Problem,
    inputs: Inputs,
    *,
    tile: int | None = None,
    filled: Tensor | None = None,
) -> Workspace:
    """Without a `tile`, it has lists for every size of tile, and so serves a backward pass whichever that selects.

    `filled` is the memory of an earlier workspace for the same problem.
    """
    key_mask, query_mask = inputs.key_mask, inputs.query_mask
    size = schedule_size = MARKS.value + problem.batch * problem.heads * ceil_div(problem.queries, RESIDENT_TOKENS)
    tiles = _TILE_SIZES if tile is None else (tile,)
    starts: list[dict[int, int]] = [{}, {}]
    for side, mask, length in zip(starts, (key_mask, query_mask), (problem.keys, problem.queries), strict=True):
        for each in () if mask is None else tiles:
            side[each] = round_up(size, _ALIGNED_WORDS)
            size = side[each] + problem.batch * LIST_FIELDS.value * (ceil_div(length, each) + 1)
    table_starts = []
    # With segment ids, both sides have the same table.
    for length in (problem.queries, problem.keys)[: problem.segmented + (inputs.cu_seqlens_q is not None)]:
        table_starts.append(round_up(size, _ALIGNED_WORDS))
        size = table_starts[-1] + problem.batch * segments.SEGMENT_FIELDS.value * length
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
    if not table_starts:
        return Workspace(memory, lists[0], lists[1], None, None)
    tables = memory[table_starts[0] :], memory[table_starts[-1] :]
    if filled is None:
        _fill_tables(recorder, problem, inputs, *tables)
    return Workspace(memory, lists[0], lists[1], *tables)


def _fill_tables(recorder: Recorder, problem: Problem, inputs: Inputs, of_queries: Tensor, of_keys: Tensor) -> None:
    launch = partial(launch_early, recorder, enable_fp_fusion=False)
    blocks = ceil_div(max(problem.queries, problem.keys), segments.BLOCK.value)
    if inputs.segment_ids is not None:
        ids = segments.Ids(inputs.segment_ids, inputs.segment_ids.stride(0) * 16, inputs.segment_ids.stride(1))
        summaries = recorder.empty((problem.batch * blocks, segments.SUMMARY_WORDS.value), torch.int32)
        launch(segments.summarize_ids_kernel, len(summaries), ids, summaries, problem.keys, num_warps=1)
        launch(segments.table_from_ids_kernel, len(summaries), ids, summaries, of_keys, problem.keys, num_warps=16)
    else:
        starts = [recorder.contiguous(x) for x in (inputs.cu_seqlens_q, inputs.cu_seqlens_k) if x is not None]
        sizes = (problem.queries, problem.keys, len(starts[0]) - 1)
        launch(segments.tables_from_boundaries_kernel, (blocks, 2), of_queries, of_keys, *starts, *sizes)


def as_mask(mask: Tensor | None) -> Mask | None:
    """From `[B, S]` or `[B, 1, 1, S]`."""
    return None if mask is None else Mask(mask, mask.stride(0) * 16, mask.stride(-1))
