"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide 128."""

import torch

from .._common.attention.config import Pipeline, Problem, Tiles

PIPELINED_FORWARD = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, in_registers=True, optimistic=True),
    128: Pipeline(block_streamed=128, first_stages=2, second_stages=3, optimistic=True),
    192: Pipeline(block_streamed=128, first_stages=2, second_stages=2, optimistic=True),
    256: Pipeline(block_streamed=64, first_stages=2, second_stages=2, optimistic=True),
}
PIPELINED_BACKWARD_DQ = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, resident_stages=2),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, in_registers=True),
    192: Pipeline(block_streamed=64, first_stages=3, second_stages=3),
    256: Pipeline(block_streamed=32, first_stages=3, second_stages=2),
}
PIPELINED_BACKWARD_DKDV = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, resident_stages=2),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, registers=240),
    192: Pipeline(block_streamed=32, first_stages=4, second_stages=4, registers=240),
    256: Pipeline(block_streamed=32, first_stages=3, second_stages=2, gradients="k,v"),
}
FUSED_BACKWARD = {
    64: Pipeline(block_streamed=128, first_stages=3, second_stages=3, registers=240, gradients="qkv"),
    128: Pipeline(block_streamed=64, first_stages=3, second_stages=3, registers=240, gradients="qkv"),
}
# Up to this many keys, a large share of the tiles is mixed, and smaller ones waste less.
SHORT_KEYS = 1024
SHORT_FORWARD = PIPELINED_FORWARD | {
    64: Pipeline(
        block_streamed=64, first_stages=8, second_stages=8, resident_stages=2, in_registers=True, optimistic=True
    )
}
SHORT_BACKWARD_DQ = PIPELINED_BACKWARD_DQ | {
    64: Pipeline(block_streamed=64, first_stages=6, second_stages=6, in_registers=True)
}
SHORT_BACKWARD_DKDV = PIPELINED_BACKWARD_DKDV | {
    64: Pipeline(block_streamed=64, first_stages=6, second_stages=6, in_registers=True)
}
# Below this many queries or keys, a pipeline has no time to earn its set-up.
SHORTEST_PIPELINED = 256

HOPPER_FORWARD = {
    64: Tiles(block_queries=128, block_keys=64, warps=4, stages=3, tma=True),
    128: Tiles(block_queries=128, block_keys=128, warps=8, stages=3, tma=True),
    256: Tiles(block_queries=128, block_keys=64, warps=8, stages=2, tma=True),
}
HOPPER_BACKWARD_DQ = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    128: Tiles(block_queries=128, block_keys=64, warps=8, stages=3, tma=True),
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
# With every key in one tile, the weights are rounded once, as in PyTorch's own kernels.
ONE_KEY_TILE = Tiles(block_queries=64, block_keys=128, warps=4, stages=1)
# Many queries against a short text, with heads of up to 64.
SHORT_TEXT = Tiles(block_queries=128, block_keys=32, warps=4, stages=1)
# Decoding, on any GPU. It is bound by memory, so the keys are split until there are enough programs.
FEW_QUERIES = {
    64: Tiles(block_queries=16, block_keys=64, warps=4, stages=3),
    128: Tiles(block_queries=16, block_keys=64, warps=4, stages=3),
    256: Tiles(block_queries=16, block_keys=32, warps=4, stages=3),
}
FORCE = None
LONGEST_UNLISTED = 1024
# Between them, these select every kernel that some length selects. A first call compiles for them in this order,
# which starts the slowest first.
TYPICAL_LENGTHS = (SHORT_KEYS, 2 * SHORT_KEYS, 255, 128, 64, 16)


def select_forward(problem: Problem) -> Tiles | Pipeline:
    if problem.dtype == torch.float32:
        return FLOAT32[problem.width]
    if problem.keys <= ONE_KEY_TILE.block_keys and problem.width == 64 and problem.queries >= SHORT_KEYS:
        return SHORT_TEXT
    if 64 < problem.keys <= ONE_KEY_TILE.block_keys and problem.width <= 128:
        return ONE_KEY_TILE
    if problem.queries * problem.group <= FEW_QUERIES[problem.width].block_queries:
        return FEW_QUERIES[problem.width]
    return _select(SHORT_FORWARD if problem.keys <= SHORT_KEYS else PIPELINED_FORWARD, HOPPER_FORWARD, problem)


def select_combine(splits: int) -> tuple[int, int]:
    """How many splits a program of `combine_kernel` reads at once, and its warps."""
    return (8, 1) if splits <= 16 else (64, 4)


def select_backward_dq(problem: Problem) -> Tiles | Pipeline:
    return _select(
        SHORT_BACKWARD_DQ if problem.keys <= SHORT_KEYS else PIPELINED_BACKWARD_DQ, HOPPER_BACKWARD_DQ, problem
    )


def select_backward_dkdv(problem: Problem) -> Tiles | Pipeline:
    return _select(
        SHORT_BACKWARD_DKDV if problem.keys <= SHORT_KEYS else PIPELINED_BACKWARD_DKDV, HOPPER_BACKWARD_DKDV, problem
    )


def _select(pipelined: dict[int, Pipeline], hopper: dict[int, Tiles], problem: Problem) -> Tiles | Pipeline:
    if problem.dtype == torch.float32:
        return FLOAT32[problem.width]
    if problem.can_pipeline and min(problem.queries, problem.keys) >= SHORTEST_PIPELINED:
        return pipelined[problem.pipelined_width]
    return (hopper if problem.device.is_hopper else PORTABLE)[problem.width]
