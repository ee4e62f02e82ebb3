"""The order in which the attention kernels do their work.

The Hopper kernels take their jobs as a `Schedule` says: see `sm90/claims.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

COUNTER = tl.constexpr(0)
ANY_MARKED = tl.constexpr(1)
MARKS = tl.constexpr(4)  # From here on, a word for each job of the forward pass.

# Triton would compile anew for a 0 or a 1.
IN_ROTATION = tl.constexpr(2)  # The programs take turns, and the memory is not used.
BY_CLAIMS = tl.constexpr(3)  # Whichever program is free takes the next job.
ONLY_MARKED = tl.constexpr(4)  # Likewise, for the jobs that an optimistic launch marked.

_CLEARED_WORDS = tl.constexpr(256)


class Schedule(NamedTuple):
    memory: tl.tensor
    """int32, which must start as zeros."""
    order: tl.tensor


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
    # The one smaller wave goes first, where later jobs fill the gaps that its long ones leave.
    rest = heads % heads_per_wave
    later = work >= rest * tiles
    first_head = tl.where(later, rest + (work - rest * tiles) // (heads_per_wave * tiles) * heads_per_wave, 0)
    within_wave, wave = work - first_head * tiles, tl.where(later, heads_per_wave, rest)
    return first_head + within_wave % wave, within_wave // wave
