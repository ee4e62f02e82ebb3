"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide 128."""

from typing import NamedTuple

import torch

from .._common.attention.pipelines import Pipeline, Shape


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False


PIPELINED_FORWARD = {
    64: Pipeline(128, 4, 4, in_registers=True, optimistic=True),
    128: Pipeline(128, 2, 3, optimistic=True),
    256: Pipeline(64, 2, 2, optimistic=True),
}
PIPELINED_GRAD_QUERIES = {64: Pipeline(128, 4, 4, 2), 128: Pipeline(64, 4, 4, in_registers=True)}
PIPELINED_GRAD_KEYS = {64: Pipeline(128, 4, 4, 2), 128: Pipeline(64, 4, 4, 1, 240)}
# Up to this many keys, a large share of the tiles is mixed, and smaller ones waste less.
SHORT_KEYS = 1024
SHORT_FORWARD = PIPELINED_FORWARD | {64: Pipeline(64, 8, 8, 2, in_registers=True, optimistic=True)}
SHORT_GRAD_QUERIES = PIPELINED_GRAD_QUERIES | {64: Pipeline(64, 6, 6, in_registers=True)}
SHORT_GRAD_KEYS = PIPELINED_GRAD_KEYS | {64: Pipeline(64, 6, 6, in_registers=True)}
# Below this many queries or keys, a pipeline has no time to earn its set-up.
SHORTEST_PIPELINED = 256

HOPPER_FORWARD = {
    64: Tiles(128, 64, 4, 3, tma=True),
    128: Tiles(128, 128, 8, 3, tma=True),
    256: Tiles(128, 64, 8, 2, tma=True),
}
HOPPER_GRAD_QUERIES = {
    64: Tiles(64, 64, 4, 3),
    128: Tiles(128, 64, 8, 3, tma=True),
    256: Tiles(128, 32, 8, 2, tma=True),
}
HOPPER_GRAD_KEYS = {
    64: Tiles(64, 64, 4, 2, tma=True),
    128: Tiles(64, 64, 4, 2, tma=True),
    256: Tiles(64, 64, 8, 2, tma=True),
}
# For all three kernels on any other GPU. They fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 32, 4, 1)}
# Exact float32 products do not run on the tensor cores, and larger tiles spill.
FLOAT32 = {64: Tiles(32, 32, 4, 1), 128: Tiles(32, 32, 8, 1), 256: Tiles(16, 16, 8, 1)}
# With every key in one tile, the weights are rounded once, as in PyTorch's own kernels.
ONE_KEY_TILE = Tiles(64, 128, 4, 1)
# Many queries against a short text, with heads of up to 64.
SHORT_TEXT = Tiles(128, 32, 4, 1)
# Decoding, on any GPU. It is bound by memory, so the keys are split until there are enough programs.
FEW_QUERIES = {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)}
SPLIT_PROGRAMS_PER_MULTIPROCESSOR = 8
FEWEST_KEYS_PER_SPLIT = 256
MOST_SPLITS = 64


def select_forward(shape: Shape) -> Tiles | Pipeline:
    if shape.dtype == torch.float32:
        return FLOAT32[shape.width]
    if shape.keys <= ONE_KEY_TILE.keys and shape.width == 64 and shape.queries >= SHORT_KEYS:
        return SHORT_TEXT
    if 64 < shape.keys <= ONE_KEY_TILE.keys and shape.width <= 128:
        return ONE_KEY_TILE
    if shape.queries <= FEW_QUERIES[shape.width].queries:
        return FEW_QUERIES[shape.width]
    return _select(SHORT_FORWARD if shape.keys <= SHORT_KEYS else PIPELINED_FORWARD, HOPPER_FORWARD, shape)


def count_splits(shape: Shape, batch_heads: int) -> int:
    """How many programs share the keys of one tile of queries."""
    if shape.queries > FEW_QUERIES[shape.width].queries:
        return 1
    wanted = shape.device.multiprocessors * SPLIT_PROGRAMS_PER_MULTIPROCESSOR // batch_heads
    return max(1, min(wanted, shape.keys // FEWEST_KEYS_PER_SPLIT, MOST_SPLITS))


def select_grad_queries(shape: Shape) -> Tiles | Pipeline:
    return _select(
        SHORT_GRAD_QUERIES if shape.keys <= SHORT_KEYS else PIPELINED_GRAD_QUERIES, HOPPER_GRAD_QUERIES, shape
    )


def select_grad_keys(shape: Shape) -> Tiles | Pipeline:
    return _select(SHORT_GRAD_KEYS if shape.keys <= SHORT_KEYS else PIPELINED_GRAD_KEYS, HOPPER_GRAD_KEYS, shape)


def _select(pipelined: dict[int, Pipeline], hopper: dict[int, Tiles], shape: Shape) -> Tiles | Pipeline:
    if shape.dtype == torch.float32:
        return FLOAT32[shape.width]
    if shape.can_pipeline and shape.width in pipelined and min(shape.queries, shape.keys) >= SHORTEST_PIPELINED:
        return pipelined[shape.width]
    return (hopper if shape.device.is_hopper else PORTABLE)[shape.width]
