"""Tile tables by the heads' width, measured with `benchmarks/tune.py`. Tile sizes must divide 128."""

import torch

from .._common.attention.config import RESIDENT_TOKENS, Pipeline, Problem, Tiles
from .._common.attention.tables import (
    FLOAT32,
    HOPPER_BACKWARD_DKDV,
    HOPPER_FLOAT32_BACKWARD_DKDV,
    HOPPER_FLOAT32_BACKWARD_DQ,
    HOPPER_FLOAT32_FORWARD,
    PIPELINED_BACKWARD_DKDV,
    PIPELINED_BACKWARD_DQ,
    PIPELINED_FORWARD,
    PORTABLE,
    PORTABLE_FORWARD,
    SHORT_JOB_BACKWARD_DKDV,
    SHORT_JOB_BACKWARD_DQ,
    SHORT_JOB_FORWARD,
    has_short_jobs,
    select_row,
    suits_hopper_float32,
    suits_pipeline,
)
from .._common.cancellation import FEW_KEYS
from .._common.sizes import round_up

# Five matmuls instead of seven. The jobs of a head follow one another, which takes long jobs and many to pay off.
FUSED_BACKWARD = {
    64: Pipeline(block_streamed=128, first_stages=3, second_stages=2, registers=240, gradients="qkv"),
    128: Pipeline(block_streamed=64, first_stages=3, second_stages=2, registers=240, gradients="qkv"),
}
SHORTEST_FUSED = 1280
FEWEST_FUSED_ROUNDS = {False: 4, True: 8}
"""By whether the call is causal, where the longest jobs come last."""

# Further steps for each logit need registers, and with large tiles dq waits less often for a bias or for noise.
FORWARD_WITH_STEPS = PIPELINED_FORWARD | {128: PIPELINED_FORWARD[128]._replace(registers=240)}
BACKWARD_DQ_WITH_STEPS = PIPELINED_BACKWARD_DQ | {
    128: Pipeline(block_streamed=128, first_stages=2, second_stages=2, registers=240)
}
# Segments are mostly short, and so many of their tiles are masked.
SEGMENTED_FORWARD = SHORT_JOB_FORWARD | {
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, in_registers=True, optimistic=True)
}

# A Hopper kernel may have this many times the rows of a portable one, which packs a group's heads, and still be faster.
MOST_PIPELINED_PADDING = 1.4

HOPPER_FORWARD = {
    64: Tiles(block_queries=128, block_keys=64, warps=4, stages=3, tma=True),
    128: Tiles(block_queries=128, block_keys=64, warps=8, stages=4, tma=True),
    256: Tiles(block_queries=128, block_keys=64, warps=8, stages=2, tma=True),
}
HOPPER_BACKWARD_DQ = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    128: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
    256: Tiles(block_queries=128, block_keys=32, warps=8, stages=2, tma=True),
}
# The forward pass of a brief call, or of at most 64 rows: queries times the heads of a group.
HOPPER_SMALL = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    128: Tiles(block_queries=64, block_keys=64, warps=4, stages=3),
    256: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
}
# With every key in one tile, the weights are rounded once, as in PyTorch's own kernels.
ONE_KEY_TILE = Tiles(block_queries=64, block_keys=128, warps=4, stages=1)
# For heads of up to 64 against a text such as CLIP's 77 tokens, which three of these tiles cover.
SHORT_TEXT = Pipeline(block_streamed=32, first_stages=6, second_stages=6, resident_stages=2, registers=104, programs=2)
# At most 16 rows, on any GPU.
FEW_ROWS = {
    64: Tiles(block_queries=16, block_keys=128, warps=4, stages=3),
    128: Tiles(block_queries=16, block_keys=64, warps=4, stages=3),
    256: Tiles(block_queries=16, block_keys=32, warps=4, stages=3),
}
CORRECT_DELTA = Tiles(block_queries=64, block_keys=16, warps=4, stages=1)
# A brief call reads a mask of up to this many tokens in every program, which saves the launch that lists its tiles.
LONGEST_UNLISTED = 2048
# Between them, these select every kernel that some length selects. A first call compiles for them in this order,
# which starts the slowest first.
TYPICAL_LENGTHS = (2**17, 2304, 2048, 1152, 1024, 256, 129, 128, 96, 65, 64, FEW_KEYS, 1)


def select_forward(problem: Problem) -> Tiles | Pipeline:
    rows, width = problem.queries * problem.group, problem.width
    if problem.dtype == torch.float32:
        return (HOPPER_FLOAT32_FORWARD if suits_hopper_float32(problem) and rows > 32 else FLOAT32)[width]
    fills_tiles = round_up(problem.queries, RESIDENT_TOKENS) * problem.group <= MOST_PIPELINED_PADDING * round_up(
        rows, 64
    )
    # With narrow heads, three portable programs share a multiprocessor.
    if fills_tiles and suits_pipeline(problem, problem.queries, problem.keys, 3 if width == 64 else 1):
        if width == 64 and 64 < problem.keys <= 3 * SHORT_TEXT.block_streamed:
            return SHORT_TEXT
        return _pipelined_forward_table(problem)[problem.pipelined_width]
    if 64 < problem.keys <= ONE_KEY_TILE.block_keys and width <= 128 and not problem.has_steps_for_pairs:
        return ONE_KEY_TILE
    if rows <= FEW_ROWS[width].block_queries:
        return FEW_ROWS[width]
    # The larger tiles leave neither registers for further steps, nor shared memory for a bias.
    small = problem.is_brief or rows <= HOPPER_SMALL[width].block_queries or problem.has_steps_for_pairs
    if not problem.device.is_hopper:
        return (PORTABLE if small else PORTABLE_FORWARD)[width]
    return (HOPPER_SMALL if small else HOPPER_FORWARD)[width]


def _pipelined_forward_table(problem: Problem) -> dict[int, Pipeline]:
    if problem.segmented:
        return SEGMENTED_FORWARD
    if has_short_jobs(problem, problem.keys):
        return SHORT_JOB_FORWARD
    return FORWARD_WITH_STEPS if problem.has_steps_for_pairs else PIPELINED_FORWARD


def select_backward_dq(problem: Problem) -> Tiles | Pipeline:
    pipelined = BACKWARD_DQ_WITH_STEPS if problem.has_steps_for_pairs else PIPELINED_BACKWARD_DQ
    if has_short_jobs(problem, problem.keys):
        pipelined = SHORT_JOB_BACKWARD_DQ
    return select_row(problem, pipelined, HOPPER_BACKWARD_DQ, HOPPER_FLOAT32_BACKWARD_DQ)


def select_backward_dkdv(problem: Problem) -> Tiles | Pipeline:
    """If the row gives dq too, `select_backward_dq` is not asked."""
    small_tiles = has_short_jobs(problem, problem.queries) or problem.has_steps_for_pairs  # Large ones would spill.
    pipelined = SHORT_JOB_BACKWARD_DKDV if small_tiles else PIPELINED_BACKWARD_DKDV
    shorter = min(problem.queries, problem.keys)
    if (
        (problem.group == 1 or not problem.causal)  # A whole group's longest job would end the launch alone.
        # Jobs take turns by a count that knows only the causal limit, and further steps would not fit the registers.
        and not (problem.window or problem.segmented or problem.has_steps_for_pairs)
        and problem.width in FUSED_BACKWARD
        and (problem.key_size > 64) == (problem.width > 64)
        and shorter * problem.visible_share >= SHORTEST_FUSED
        and problem.count_rounds(shorter) / problem.group >= FEWEST_FUSED_ROUNDS[problem.causal]
    ):
        pipelined = FUSED_BACKWARD
    return select_row(problem, pipelined, HOPPER_BACKWARD_DKDV, HOPPER_FLOAT32_BACKWARD_DKDV)


def select_correct_delta(_problem: Problem) -> Tiles:
    """It mostly has a few keys, and so is bound by memory on any GPU."""
    return CORRECT_DELTA


def select_grad_bias(problem: Problem) -> Tiles:
    return (FLOAT32 if problem.dtype == torch.float32 else PORTABLE)[problem.width]
