"""The tile tables that both attention packages select from, by the heads' width. Tile sizes must divide 128."""

import torch

from .config import RESIDENT_TOKENS, Pipeline, Problem, Tiles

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
    256: Pipeline(block_streamed=32, first_stages=2, second_stages=2),
}
PIPELINED_BACKWARD_DKDV = {
    64: Pipeline(block_streamed=128, first_stages=4, second_stages=4, resident_stages=2),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, registers=240),
    192: Pipeline(block_streamed=32, first_stages=4, second_stages=4, registers=240),
    256: Pipeline(block_streamed=32, first_stages=2, second_stages=2, gradients="k,v"),
}
# In a job of up to this many tokens, much of the time goes to its start, its end and its masked tiles.
SHORT_JOB = 1024
SHORT_JOB_FORWARD = PIPELINED_FORWARD | {
    64: Pipeline(
        block_streamed=64,
        first_stages=3,
        second_stages=3,
        resident_stages=2,
        registers=104,
        optimistic=True,
        programs=2,
    ),
    128: Pipeline(block_streamed=64, first_stages=4, second_stages=4, resident_stages=2, optimistic=True),
}
SHORT_JOB_BACKWARD_DQ = PIPELINED_BACKWARD_DQ | {
    64: Pipeline(block_streamed=32, first_stages=4, second_stages=4, registers=104, programs=2)
}
SHORT_JOB_BACKWARD_DKDV = PIPELINED_BACKWARD_DKDV | {
    64: Pipeline(block_streamed=64, first_stages=6, second_stages=6, in_registers=True)
}

HOPPER_BACKWARD_DKDV = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2, tma=True),
    128: Tiles(block_queries=64, block_keys=64, warps=4, stages=2, tma=True),
    256: Tiles(block_queries=64, block_keys=64, warps=8, stages=2, tma=True),
}
# For any other GPU. They fit the 101,376 bytes of shared memory of a consumer card.
PORTABLE = {
    64: Tiles(block_queries=64, block_keys=64, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    256: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
}
# With fewer queries than features, Triton splits the second matmul by features, and the weights pass between warps.
PORTABLE_FORWARD = PORTABLE | {
    64: Tiles(block_queries=128, block_keys=64, warps=4, stages=3),
    128: Tiles(block_queries=128, block_keys=32, warps=4, stages=2),
}
# A float32 operand is three bf16 ones, and larger tiles spill.
FLOAT32 = {
    64: Tiles(block_queries=32, block_keys=32, warps=4, stages=1),
    128: Tiles(block_queries=32, block_keys=32, warps=8, stages=1),
    256: Tiles(block_queries=16, block_keys=16, warps=8, stages=1),
}
# Hopper's own matmuls need a resident tile of 64, for which the widest heads' backward pass has no room.
HOPPER_FLOAT32_FORWARD = {
    64: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    128: Tiles(block_queries=64, block_keys=32, warps=4, stages=2),
    256: Tiles(block_queries=64, block_keys=32, warps=8, stages=1),
}
HOPPER_FLOAT32_BACKWARD_DQ = {
    64: Tiles(block_queries=64, block_keys=32, warps=4, stages=1),
    128: Tiles(block_queries=128, block_keys=32, warps=8, stages=1),
    256: Tiles(block_queries=16, block_keys=32, warps=4, stages=1),
}
HOPPER_FLOAT32_BACKWARD_DKDV = {
    64: Tiles(block_queries=32, block_keys=64, warps=4, stages=1),
    128: Tiles(block_queries=32, block_keys=64, warps=4, stages=1),
    256: Tiles(block_queries=64, block_keys=16, warps=8, stages=1),
}


def has_short_jobs(problem: Problem, streamed_tokens: int) -> bool:
    return streamed_tokens * problem.visible_share <= SHORT_JOB


def suits_pipeline(problem: Problem, resident_tokens: int, streamed_tokens: int, rounds: int = 1) -> bool:
    """A brief call with only so many `rounds` of short jobs would end before a Hopper kernel had earned its set-up."""
    few = problem.is_brief and problem.count_rounds(resident_tokens) <= rounds and streamed_tokens <= 2 * SHORT_JOB
    # If both sides fit in half a job, one of the two warpgroups would only multiply padding.
    return problem.can_pipeline and not few and max(resident_tokens, streamed_tokens) > RESIDENT_TOKENS // 2


def suits_hopper_float32(problem: Problem) -> bool:
    """ptxas 12.8 has miscompiled those rows' matmuls for narrow tiles, which then read outside shared memory."""
    return problem.device.is_hopper and problem.has_wide_rows


def select_row(
    problem: Problem,
    pipelined: dict[int, Pipeline],
    hopper: dict[int, Tiles],
    hopper_float32: dict[int, Tiles],
    portable: dict[int, Tiles] | None = None,
) -> Tiles | Pipeline:
    """From one kernel's tables for Hopper, or else from those that suit any GPU."""
    longer = max(problem.queries, problem.keys)
    if suits_pipeline(problem, longer, longer):
        return pipelined[problem.pipelined_width]
    if problem.dtype == torch.float32:
        return (hopper_float32 if suits_hopper_float32(problem) else FLOAT32)[problem.width]
    return (hopper if problem.device.is_hopper else portable or PORTABLE)[problem.width]
