# A copy of shared/src/kernel_shared/copied/attention/work.py. Edit that file and run `nox -s sync`.
"""How many jobs share the streamed side of one resident tile: one rule for every kernel and shape."""

from typing import Literal, TypeAlias

from ..sizes import ceil_div
from .config import RESIDENT_TOKENS, Pipeline, Problem, Tiles

KernelName: TypeAlias = Literal["forward", "backward_dq", "backward_dkdv"]

# Costs, in the time that a job takes to stream one token.
START_COST = 256
"""Of a job's first loads and last stores."""
ENTRY_COST = 128
"""Of writing a split's float32 results and reading them again."""
COMBINE_COST = 384
"""Of the launch that does so."""
SPLIT_COST = 6
"""Of each split in that launch, where a row takes them in turn."""
MOST_ROUNDS = 4
"""Splits fill the GPU at most this often, which bounds their memory whatever the shape."""
RAGGED_SHARE = 0.75
"""How much of its longest row an average row of a masked batch is taken to have."""


def block_sizes(row: Tiles | Pipeline, keys_resident: bool = False) -> tuple[int, int]:
    """The tokens of a resident tile, and of a streamed one."""
    if isinstance(row, Pipeline):
        return RESIDENT_TOKENS, row.block_streamed
    return (row.block_keys, row.block_queries) if keys_resident else (row.block_queries, row.block_keys)


def count_splits(name: KernelName, problem: Problem, row: Tiles | Pipeline, jobs: int, masked: bool = False) -> int:
    """The count with which the kernel should end soonest, given the `jobs` that it has without splitting.

    It ends when its longest job does, or its last round of jobs. The candidates give each multiprocessor as many.
    """
    keys_resident = name == "backward_dkdv"
    tokens, heads = (problem.queries, problem.group) if keys_resident else (problem.keys, 1)
    block, step = block_sizes(row, keys_resident)
    reach = tokens if problem.window is None else min(tokens, problem.window + block)
    tiles = ceil_div(reach, step)
    multiprocessors = problem.device.multiprocessors
    at_once = multiprocessors * (row.programs if isinstance(row, Pipeline) else max(8 // row.warps, 1))
    mean_share = min(problem.visible_share * (tokens / reach), 1) * (RAGGED_SHARE if masked else 1)

    def cost(splits: int) -> float:
        of_heads = min(splits, heads)
        longest = ceil_div(heads, of_heads) * ceil_div(tiles, splits // of_heads) * step
        fixed, combine = (
            (START_COST, 0) if splits == 1 else (START_COST + ENTRY_COST, COMBINE_COST + SPLIT_COST * splits)
        )
        rounds = ceil_div(jobs * splits, at_once)
        return max(longest + fixed, rounds * (longest * mean_share + fixed)) + combine

    def even(splits: int) -> int:
        """The fewest splits whose longest is no longer."""
        if splits <= heads:
            return ceil_div(heads, ceil_div(heads, splits))
        return heads * ceil_div(tiles, ceil_div(tiles, splits // heads))

    candidates = [total // jobs for total in range(multiprocessors, MOST_ROUNDS * at_once + 1, multiprocessors)]
    return min([1, *[even(splits) for splits in candidates if splits > 1]], key=cost)


def combine_tile(splits: int) -> tuple[int, int]:
    """How many splits of a row a program that combines them reads at once, and its warps."""
    return (8, 1) if splits <= 16 else (64, 4)


TYPICAL_SPLITS = (2, 64)
"""One for each result of `combine_tile`. Which lengths are split depends on the batch and the heads."""
