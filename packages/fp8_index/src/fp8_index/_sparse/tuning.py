"""Tile tables for sparse attention. `benchmarks/tune_sparse.py` times candidates."""

from typing import NamedTuple

from .._common.device import DeviceInfo


class Problem(NamedTuple):
    device: DeviceInfo
    heads: int
    fp8: bool
    can_pipeline: bool = False
    """Whether the Hopper kernel can run it."""


class Tiles(NamedTuple):
    block_heads: int
    """At most."""
    block_keys: int
    warps: int
    stages: int
    programs: int = 1
    """How many share a multiprocessor. The forward pass splits the keys until there are as many."""


class Pipeline(NamedTuple):
    in_registers: bool
    """Whether 256 of the queries' features move to registers, which spares shared memory's bandwidth."""
    scorer_registers: int
    """For each thread. The loader gets the rest of 192."""
    block_heads: int = 64
    block_keys: int = 32
    stages: int = 4
    programs: int = 1


PIPELINED = Pipeline(in_registers=True, scorer_registers=144)
PIPELINED_FP8 = Pipeline(in_registers=False, scorer_registers=80)
FEWEST_PIPELINED_HEADS = 17
SHORTEST_SPLIT = 64
"""In keys."""

HOPPER_FORWARD = Tiles(block_heads=32, block_keys=32, warps=4, stages=3, programs=2)
HOPPER_GRAD_Q = Tiles(block_heads=32, block_keys=32, warps=8, stages=3)
HOPPER_GRAD_KV = Tiles(block_heads=64, block_keys=16, warps=8, stages=2)
HOPPER_TARGET = Tiles(block_heads=128, block_keys=128, warps=8, stages=3)
# These fit the 101,376 bytes of shared memory of a consumer card.
FORWARD = Tiles(block_heads=16, block_keys=32, warps=4, stages=2)
BACKWARD = Tiles(block_heads=16, block_keys=16, warps=8, stages=1)
TARGET = Tiles(block_heads=64, block_keys=128, warps=4, stages=3)


def select_forward(problem: Problem) -> Tiles | Pipeline:
    if problem.can_pipeline and problem.heads >= FEWEST_PIPELINED_HEADS:
        return PIPELINED_FP8 if problem.fp8 else PIPELINED
    return HOPPER_FORWARD if problem.device.is_hopper else FORWARD


def select_grad_q(problem: Problem) -> Tiles:
    return HOPPER_GRAD_Q if problem.device.is_hopper else BACKWARD


def select_grad_kv(problem: Problem) -> Tiles:
    return HOPPER_GRAD_KV if problem.device.is_hopper else BACKWARD


def select_target(problem: Problem) -> Tiles:
    return HOPPER_TARGET if problem.device.is_hopper else TARGET
