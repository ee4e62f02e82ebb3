"""Tile tables, measured with `benchmarks/tune.py`. Tile sizes must divide the workspace's block of 128 tokens."""

from typing import NamedTuple

import torch

from .._common.attention.pipelines import Pipeline, Shape


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    optimistic: bool = False
    """Forward pass in bf16 only: try the softmax without a running maximum first."""


PIPELINED_FORWARD = {
    64: Pipeline(128, 4, 4, in_registers=True, optimistic=True),
    128: Pipeline(128, 2, 3, optimistic=True),
    256: Pipeline(64, 2, 2, optimistic=True),
}
PIPELINED_GRAD_QUERIES = {64: Pipeline(128, 4, 4, 2), 128: Pipeline(64, 4, 4, 1, 240, in_registers=True)}
PIPELINED_GRAD_KEYS = {64: Pipeline(128, 4, 4, 2), 128: Pipeline(64, 4, 4, 1, 240)}
# Below this many queries, a pipeline has no time to earn its set-up.
SHORTEST_PIPELINED = 256

HOPPER_FORWARD = {
    64: Tiles(128, 64, 4, 3, tma=True, optimistic=True),
    128: Tiles(128, 128, 8, 3, tma=True, optimistic=True),
    256: Tiles(128, 64, 8, 2, tma=True, optimistic=True),
}
HOPPER_GRAD_QUERIES = {
    64: Tiles(64, 64, 4, 3, tma=True),
    128: Tiles(64, 64, 4, 2, tma=True),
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


def select_forward(shape: Shape) -> Tiles | Pipeline:
    return _select(PIPELINED_FORWARD, HOPPER_FORWARD, shape)


def select_grad_queries(shape: Shape) -> Tiles | Pipeline:
    return _select(PIPELINED_GRAD_QUERIES, HOPPER_GRAD_QUERIES, shape)


def select_grad_keys(shape: Shape) -> Tiles | Pipeline:
    return _select(PIPELINED_GRAD_KEYS, HOPPER_GRAD_KEYS, shape)


def _select(pipelined: dict[int, Pipeline], hopper: dict[int, Tiles], shape: Shape) -> Tiles | Pipeline:
    if shape.dtype == torch.float32:
        return FLOAT32[shape.width]
    if shape.can_pipeline and shape.width in pipelined and shape.queries >= SHORTEST_PIPELINED:
        return pipelined[shape.width]
    return (hopper if shape.device.is_hopper else PORTABLE)[shape.width]
