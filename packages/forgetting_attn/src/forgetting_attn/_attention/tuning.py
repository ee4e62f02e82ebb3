"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide the workspace's block of 128 tokens."""

import torch

from .._common.attention.config import Pipeline, Problem, Tiles

PIPELINED_FORWARD = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, in_registers=True, optimistic=True),
    128: Pipeline(block_streamed=128, first_stages=2, second_stages=3, optimistic=True),
    256: Pipeline(block_streamed=64, first_stages=2, second_stages=2, optimistic=True),
}
PIPELINED_BACKWARD_DQ = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, resident_stages=2),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, registers=240, in_registers=True),
}
PIPELINED_BACKWARD_DKDV = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, resident_stages=2),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, registers=240),
}
# Below this many queries, a pipeline has no time to earn its set-up.
SHORTEST_PIPELINED = 256
# Between them, these select every kernel that some length selects. A first call compiles for them in this order,
# which starts the slowest first. The optimistic kernel needs a call that is neither brief nor split.
TYPICAL_LENGTHS = (2**17, 128)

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
HOPPER_BACKWARD_DKDV = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2, tma=True),
    128: Tiles(block_queries=64, block_keys=64, warps=4, stages=2, tma=True),
    256: Tiles(block_queries=64, block_keys=64, warps=8, stages=2, tma=True),
}
# For all three kernels on any other GPU. They fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    256: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
}
# Exact float32 products do not run on the tensor cores, and larger tiles spill.
FLOAT32 = {
    64: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
    128: Tiles(block_queries=32, block_keys=32, warps=8, stages=1),
    256: Tiles(block_queries=16, block_keys=16, warps=8, stages=1),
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
    return _select(PIPELINED_FORWARD, HOPPER_FORWARD, problem)


def select_backward_dq(problem: Problem) -> Tiles | Pipeline:
    return _select(PIPELINED_BACKWARD_DQ, HOPPER_BACKWARD_DQ, problem)


def select_backward_dkdv(problem: Problem) -> Tiles | Pipeline:
    return _select(PIPELINED_BACKWARD_DKDV, HOPPER_BACKWARD_DKDV, problem)


def select_short_forward(problem: Problem) -> Tiles:
    return _select_short(SHORT_FORWARD, problem)


def select_short_backward_dq(problem: Problem) -> Tiles:
    return _select_short(SHORT_BACKWARD_DQ, problem)


def select_short_backward_dkdv(problem: Problem) -> Tiles:
    return _select_short(SHORT_BACKWARD_DKDV, problem)


def _select_short(table: dict[int, Tiles], problem: Problem) -> Tiles:
    return (FLOAT32 if problem.dtype == torch.float32 else table)[problem.width]


def _select(pipelined: dict[int, Pipeline], hopper: dict[int, Tiles], problem: Problem) -> Tiles | Pipeline:
    if problem.dtype == torch.float32:
        return FLOAT32[problem.width]
    if problem.can_pipeline and problem.width in pipelined and problem.queries >= SHORTEST_PIPELINED:
        return pipelined[problem.width]
    return (hopper if problem.device.is_hopper else PORTABLE)[problem.width]
