"""Tile tables for decoding, by the heads' width. forgetting_attn's `benchmarks/tune_decode.py` times candidates."""

from typing import NamedTuple

import torch

from ..config import Pipeline, Problem
from ..tables import PIPELINED_FORWARD


class DecodeTiles(NamedTuple):
    block_rows: int
    """At most."""
    block_keys: int
    warps: int
    stages: int
    programs: int = 4
    """How many share a multiprocessor. That many on each are a *wave*."""
    shortest_split: int = 128
    """In keys, for each wave."""


HOPPER = {
    64: DecodeTiles(block_rows=16, block_keys=64, warps=2, stages=3),
    128: DecodeTiles(block_rows=32, block_keys=32, warps=2, stages=3),
    256: DecodeTiles(block_rows=16, block_keys=16, warps=2, stages=3),
}
# For several queries in each request, or a large group of heads. With more keys, the gates would spill.
HOPPER_TALL = {
    64: DecodeTiles(block_rows=64, block_keys=32, warps=4, stages=3),
    128: DecodeTiles(block_rows=64, block_keys=32, warps=4, stages=3, programs=2),
    256: DecodeTiles(block_rows=32, block_keys=32, warps=4, stages=3, programs=2),
}
# These fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {
    64: DecodeTiles(block_rows=32, block_keys=64, warps=4, stages=3),
    128: DecodeTiles(block_rows=32, block_keys=64, warps=4, stages=2),
    256: DecodeTiles(block_rows=16, block_keys=32, warps=4, stages=2),
}
PORTABLE_CHUNKS = {
    64: DecodeTiles(block_rows=64, block_keys=64, warps=4, stages=2, programs=2, shortest_split=512),
    128: DecodeTiles(block_rows=64, block_keys=32, warps=4, stages=2, programs=2, shortest_split=512),
    256: DecodeTiles(block_rows=32, block_keys=32, warps=4, stages=1, programs=2, shortest_split=512),
}
# Larger tiles spill.
FLOAT32 = {
    64: DecodeTiles(block_rows=16, block_keys=32, warps=4, stages=2),
    128: DecodeTiles(block_rows=16, block_keys=32, warps=8, stages=2),
    256: DecodeTiles(block_rows=16, block_keys=16, warps=8, stages=1),
}
SHORTEST_PIPELINED_SPLIT = 1024
# Few waves are fastest, since each job has to fill its pipeline and store a result. But with fewer splits than this to
# a request, rounding would leave much of the last wave empty.
WANTED_SPLITS = 6
MOST_WAVES = 6


def select_tiles(problem: Problem, rows: int) -> DecodeTiles:
    """For requests that typically have this many `rows`: queries times the heads of a group."""
    if problem.dtype == torch.float32:
        return FLOAT32[problem.width]
    if not problem.device.is_hopper:
        return PORTABLE[problem.width]
    return (HOPPER if rows <= HOPPER[problem.width].block_rows else HOPPER_TALL)[problem.width]


def select_chunk_tiles(problem: Problem, gated: bool) -> DecodeTiles | Pipeline | None:
    """For requests with many queries, or `None` if larger tiles than the usual ones gain nothing."""
    if problem.can_pipeline:
        row = PIPELINED_FORWARD[problem.pipelined_width]
        return (
            row._replace(registers=224) if gated and problem.pipelined_width == 128 else row
        )  # The loader sums gates.
    return None if problem.dtype == torch.float32 else PORTABLE_CHUNKS[problem.width]
