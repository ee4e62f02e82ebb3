"""Tile tables by the heads' width, for `benchmarks/tune_pair_bias.py` to measure. Tile sizes must divide 128."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    block_queries: int
    block_keys: int
    warps: int
    stages: int


# They fit the 101,376 bytes of shared memory of a consumer card, with a float32 bias.
SIXTEEN_BIT = {
    32: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=8, stages=2),
}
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


def select_attend(dtype: torch.dtype, width: int) -> Tiles:
    return (FLOAT32 if dtype == torch.float32 else SIXTEEN_BIT)[max(width, 32)]


# A sweep replaces one of these at a time.
select_grad_q = select_grad_kv = select_grad_bias = select_attend
