"""Tile tables by the heads' width, for `benchmarks/tune_pair_bias.py` to measure. Tile sizes must divide 128."""

from typing import NamedTuple, TypeAlias

import torch

from .._common.sizes import ceil_div


class Tiles(NamedTuple):
    block_queries: int
    block_keys: int
    warps: int
    stages: int


class Pipeline(NamedTuple):
    """A row for a Hopper kernel."""

    step: int
    """The streamed tokens in one matmul: 32 or 64."""
    stages: int = 4
    """At most."""
    registers: int = 104
    """For each thread of the math warpgroups: 104 or 112. The loader gets what is left."""

    @property
    def block_queries(self) -> int:
        """The tokens that a program holds, of either side."""
        return 128

    @property
    def block_keys(self) -> int:
        return self.block_queries


Row: TypeAlias = Tiles | Pipeline


class Problem(NamedTuple):
    dtype: torch.dtype
    width: int
    pipelined: bool
    """Whether the Hopper kernels can run it, and it is large enough to fill their jobs."""
    corrects_delta: bool
    """Only the portable kernel of the queries' gradient can."""


FEWEST_PIPELINED_LOGITS = 2**18
"""For each multiprocessor. With fewer, a Hopper kernel would end before it had earned its set-up."""
SET_UP_JOBS = 0.3
"""The time that a Hopper program takes to start and end."""
# Wider heads would spill.
PIPELINED_ATTEND = {32: Pipeline(step=64, registers=112), 64: Pipeline(step=32, registers=112)}
PIPELINED_BACKWARD = {32: Pipeline(step=32)}
PIPELINED_GRAD_BIAS = {width: Pipeline(step=32, stages=8, registers=112) for width in (32, 64)}

# They fit the 101,376 bytes of shared memory of a consumer card, with a float32 bias.
SIXTEEN_BIT = {
    32: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=8, stages=2),
}
GRAD_Q = SIXTEEN_BIT | {64: Tiles(block_queries=64, block_keys=32, warps=4, stages=3)}
GRAD_KV = SIXTEEN_BIT | {64: Tiles(block_queries=32, block_keys=64, warps=4, stages=3)}
# A float32 operand is three bf16 ones, and larger tiles spill.
FLOAT32 = {
    32: Tiles(block_queries=32, block_keys=32, warps=4, stages=2),
    64: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
    128: Tiles(block_queries=32, block_keys=32, warps=8, stages=1),
}
GRAD_BIAS_PROGRAMS = 8
"""For each multiprocessor. The rows are split until there are as many."""
FEWEST_GRAD_BIAS_ROWS = 16
"""In one split, which writes a float32 copy of the bias."""


def select_attend(problem: Problem) -> Row:
    return _select(problem, PIPELINED_ATTEND, SIXTEEN_BIT)


def select_grad_q(problem: Problem) -> Row:
    return _select(problem, {} if problem.corrects_delta else PIPELINED_BACKWARD, GRAD_Q)


def select_grad_kv(problem: Problem) -> Row:
    return _select(problem, PIPELINED_BACKWARD, GRAD_KV)


def select_grad_bias(problem: Problem) -> Row:
    return _select(problem, PIPELINED_GRAD_BIAS, SIXTEEN_BIT)


def count_grad_bias_splits(row: Row, programs: int, rows: int, multiprocessors: int) -> int:
    most = ceil_div(rows, FEWEST_GRAD_BIAS_ROWS)
    if isinstance(row, Pipeline):
        return count_row_splits(programs, most, multiprocessors)
    return min(ceil_div(multiprocessors * GRAD_BIAS_PROGRAMS, programs), most)


def count_row_splits(programs: int, jobs: int, multiprocessors: int) -> int:
    """For a Hopper kernel: into how many to split each of the `programs`, which have so many `jobs` each."""

    def duration(splits: int) -> float:
        return ceil_div(programs * splits, multiprocessors) * (ceil_div(jobs, splits) + SET_UP_JOBS)

    return min(range(1, min(jobs, multiprocessors) + 1), key=duration)


def _select(problem: Problem, pipelined: dict[int, Pipeline], portable: dict[int, Tiles]) -> Row:
    width = max(problem.width, 32)
    if problem.pipelined and width in pipelined:
        return pipelined[width]
    return (FLOAT32 if problem.dtype == torch.float32 else portable)[width]
