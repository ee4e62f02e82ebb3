"""Tile tables for sparse attention. `benchmarks/tune_sparse.py` times candidates."""

from typing import NamedTuple

from .._common.device import DeviceInfo


class Problem(NamedTuple):
    device: DeviceInfo
    heads: int
    fp8: bool
    can_pipeline: bool = False
    """Whether the Hopper kernels can run it."""


class Tiles(NamedTuple):
    block_heads: int
    """At most."""
    block_keys: int
    warps: int
    stages: int
    programs: int = 1
    """How many share a multiprocessor. The forward pass splits the keys until there are as many."""


class Pipeline(NamedTuple):
    """A row for a Hopper kernel."""

    scorer_registers: int
    """For each thread. The loader gets what the three other warpgroups leave."""
    block_keys: int = 32
    stages: int = 4
    block_heads: int = 64
    programs: int = 1


# A matmul on 32 keys runs at half the rate, but FP8 needs the loader's registers and more stages.
PIPELINED = Pipeline(scorer_registers=128, block_keys=64, stages=2)
PIPELINED_FP8 = Pipeline(scorer_registers=80)
PIPELINED_GRAD_Q = Pipeline(scorer_registers=136, stages=2)
PIPELINED_GRAD_KV = Pipeline(scorer_registers=168, block_keys=64, stages=1)
SHORTEST_SPLIT = 64
"""In keys."""
MOST_UNSORTED_BYTES = 32 << 20
"""Of the keys' float32 gradients. More leave the L2 cache, unless all queries walk their keys in one order."""

HOPPER_FORWARD = Tiles(block_heads=16, block_keys=32, warps=2, stages=2, programs=4)
HOPPER_GRAD_Q = Tiles(block_heads=32, block_keys=32, warps=8, stages=3)
HOPPER_GRAD_KV = Tiles(block_heads=32, block_keys=32, warps=8, stages=1)
HOPPER_TARGET = Tiles(block_heads=128, block_keys=128, warps=8, stages=3)
# These fit the 101,376 bytes of shared memory of a consumer card.
FORWARD = Tiles(block_heads=16, block_keys=32, warps=4, stages=2)
BACKWARD = Tiles(block_heads=16, block_keys=16, warps=8, stages=1)
TARGET = Tiles(block_heads=64, block_keys=128, warps=4, stages=3)


def select_forward(problem: Problem) -> Tiles | Pipeline:
    if problem.can_pipeline and (problem.fp8 or problem.heads > HOPPER_FORWARD.block_heads):
        return PIPELINED_FP8 if problem.fp8 else PIPELINED
    return HOPPER_FORWARD if problem.can_pipeline else FORWARD  # On an unaligned pool the first would spill.


def select_grad_q(problem: Problem) -> Tiles | Pipeline:
    if problem.can_pipeline and not problem.fp8:
        return PIPELINED_GRAD_Q
    return HOPPER_GRAD_Q if problem.device.is_hopper else BACKWARD


def select_grad_kv(problem: Problem) -> Tiles | Pipeline:
    if problem.can_pipeline and not problem.fp8:
        return PIPELINED_GRAD_KV
    return HOPPER_GRAD_KV if problem.device.is_hopper else BACKWARD


def select_target(problem: Problem) -> Tiles:
    return HOPPER_TARGET if problem.device.is_hopper else TARGET
