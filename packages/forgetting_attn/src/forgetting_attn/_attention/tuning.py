"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide the workspace's block of 128 tokens."""

import torch

from .._common.attention.config import Pipeline, Problem, Tiles
from .._common.attention.tables import (
    FLOAT32,
    HOPPER_BACKWARD_DKDV,
    HOPPER_FLOAT32_BACKWARD_DKDV,
    HOPPER_FLOAT32_BACKWARD_DQ,
    HOPPER_FLOAT32_FORWARD,
    PIPELINED_BACKWARD_DKDV,
    PIPELINED_BACKWARD_DQ,
    PIPELINED_FORWARD,
    PORTABLE_FORWARD,
    SHORT_JOB_BACKWARD_DKDV,
    SHORT_JOB_BACKWARD_DQ,
    SHORT_JOB_FORWARD,
    has_short_jobs,
    select_row,
)

# Between them, these select every kernel that some length selects. A first call compiles for them in this order,
# which starts the slowest first. The optimistic kernel needs a call that is neither brief nor split.
TYPICAL_LENGTHS = (2**17, 2048, 128)

HOPPER_FORWARD = {
    64: Tiles(block_queries=128, block_keys=64, warps=4, stages=3, tma=True, optimistic=True),
    128: Tiles(block_queries=128, block_keys=128, warps=8, stages=3, tma=True, optimistic=True),
    256: Tiles(block_queries=128, block_keys=64, warps=8, stages=2, tma=True, optimistic=True),
}
HOPPER_BACKWARD_DQ = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=3, tma=True),
    128: Tiles(block_queries=64, block_keys=64, warps=4, stages=2, tma=True),
    256: Tiles(block_queries=128, block_keys=32, warps=8, stages=2, tma=True),
}
# For the short sequences of a crowded row, on any GPU. They are chosen for few registers, and are not measured.
SHORT_FORWARD = {
    64: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    256: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
}
SHORT_BACKWARD_DQ = {
    64: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    256: Tiles(block_queries=32, block_keys=16, warps=8, stages=1),
}
SHORT_BACKWARD_DKDV = {
    64: Tiles(block_queries=32, block_keys=64, warps=4, stages=2),
    128: Tiles(block_queries=32, block_keys=64, warps=4, stages=2),
    256: Tiles(block_queries=16, block_keys=32, warps=8, stages=1),
}


def select_forward(problem: Problem) -> Tiles | Pipeline:
    pipelined = SHORT_JOB_FORWARD if has_short_jobs(problem, problem.keys) else PIPELINED_FORWARD
    return select_row(problem, pipelined, HOPPER_FORWARD, HOPPER_FLOAT32_FORWARD, PORTABLE_FORWARD)


def select_backward_dq(problem: Problem) -> Tiles | Pipeline:
    pipelined = SHORT_JOB_BACKWARD_DQ if has_short_jobs(problem, problem.keys) else PIPELINED_BACKWARD_DQ
    return select_row(problem, pipelined, HOPPER_BACKWARD_DQ, HOPPER_FLOAT32_BACKWARD_DQ)


def select_backward_dkdv(problem: Problem) -> Tiles | Pipeline:
    pipelined = SHORT_JOB_BACKWARD_DKDV if has_short_jobs(problem, problem.queries) else PIPELINED_BACKWARD_DKDV
    return select_row(problem, pipelined, HOPPER_BACKWARD_DKDV, HOPPER_FLOAT32_BACKWARD_DKDV)


def select_short_forward(problem: Problem) -> Tiles:
    return _select_short(SHORT_FORWARD, problem)


def select_short_backward_dq(problem: Problem) -> Tiles:
    return _select_short(SHORT_BACKWARD_DQ, problem)


def select_short_backward_dkdv(problem: Problem) -> Tiles:
    return _select_short(SHORT_BACKWARD_DKDV, problem)


def _select_short(table: dict[int, Tiles], problem: Problem) -> Tiles:
    return (FLOAT32 if problem.dtype == torch.float32 else table)[problem.width]
