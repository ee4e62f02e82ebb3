# A copy of shared/src/kernel_shared/copied/attention/schedule.py. Edit that file and run `nox -s sync`.
"""The order in which the attention kernels do their work.

The Hopper kernels claim jobs through a *schedule*, an int32 array that must start as zeros: see `sm90/claims.py`.
"""

import triton
import triton.language as tl

COUNTER = tl.constexpr(0)
ANY_MARKED = tl.constexpr(1)
MARKS = tl.constexpr(4)  # From here on, a word for each job of the forward pass.

_CLEARED_WORDS = tl.constexpr(256)


@triton.jit
def clear_schedule(schedule: tl.tensor, size: tl.tensor) -> None:
    """For a kernel that runs earlier anyway, which saves a launch. Its programs share the work along axis 0."""
    for first in range(tl.program_id(0) * _CLEARED_WORDS, size, tl.num_programs(0) * _CLEARED_WORDS):
        words = first + tl.arange(0, _CLEARED_WORDS)
        tl.store(schedule + words, 0, words < size)


@triton.jit
def assign_work(
    work: tl.tensor, heads: tl.tensor, tiles: tl.tensor, heads_per_wave: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The (batch x head, tile) with the number `work`.

    A wave of heads, whose keys fit in L2 together, goes through tile 0, then tile 1, and so on. With the longest
    tiles numbered first, the GPU ends on short ones.
    """
    first_head = work // (heads_per_wave * tiles) * heads_per_wave
    within_wave = work - first_head * tiles
    wave = tl.minimum(heads_per_wave, heads - first_head)
    return first_head + within_wave % wave, within_wave // wave
