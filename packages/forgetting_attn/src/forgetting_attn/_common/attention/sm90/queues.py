# A copy of shared/src/kernel_shared/copied/attention/sm90/queues.py. Edit that file and run `nox -s sync`.
"""All the queues of a program, and how the loader fills those that carry tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...rings import Ring, publish
from .jobs import GROUP_ROWS, Channel, job_channel, with_token_data
from .tile_rings import load_tile, tile_ring


class Queues(NamedTuple):
    jobs: Channel
    resident: gl.tuple
    """A ring for each resident tensor. The even stages belong to one warpgroup, and the odd ones to the other."""
    first: Channel
    """For k, or for q if keys are resident."""
    second: Ring
    """For v, or for grad_out."""


@gluon.jit
def make_queues(resident: gl.tuple, streamed: gl.tuple, CONFIG: gl.constexpr) -> Queues:
    """Takes the descriptors of the resident tensors, and of the two streamed ones."""
    gl.static_assert(
        CONFIG.registers % 8 == 0 and CONFIG.loader_registers >= 24,
        "setmaxnreg takes multiples of 8 from 24 up",
    )
    gl.static_assert(CONFIG.first_stages >= 2 and CONFIG.second_stages >= 2, "a tile is awaited while the last is held")
    # Triton evaluates an annotated assignment twice, so a ring made in one would leave unused barriers.
    ring = tile_ring(
        resident[0], GROUP_ROWS, CONFIG.key_columns, 2 * CONFIG.resident_stages, 1, 2 if CONFIG.with_dq else 1
    )
    rings: gl.tuple = (ring,)
    if len(resident) == 2:
        rings = (ring, tile_ring(resident[1], GROUP_ROWS, CONFIG.value_columns, 2 * CONFIG.resident_stages, 1, 1))
    first = tile_ring(streamed[0], CONFIG.block_streamed, CONFIG.key_columns, CONFIG.first_stages, 2, 2)
    second = tile_ring(streamed[1], CONFIG.block_streamed, CONFIG.value_columns, CONFIG.second_stages, 1, 2)
    jobs = job_channel(2 if CONFIG.with_dq else 4)  # With dq, jobs are long and shared memory is short.
    return Queues(jobs, rings, with_token_data(first, CONFIG.block_streamed), second)


@gluon.jit
def load_resident(
    queues: Queues, count: gl.tensor, resident: gl.tuple, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    """`count` is the number of earlier calls."""
    for group in gl.static_range(2):
        for index in gl.static_range(len(resident)):
            load_tile(
                queues.resident[index], 2 * count + group, resident[index], batch, head, token + group * GROUP_ROWS
            )


@gluon.jit
def begin_tile(
    queues: Queues, count: gl.tensor, streamed: gl.tuple, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    """Put the tokens' data between this and `end_tile`."""
    load_tile(queues.first.ring, count, streamed[0], batch, head, token)


@gluon.jit
def end_tile(
    queues: Queues, count: gl.tensor, streamed: gl.tuple, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    publish(queues.first.ring, count, ONLY_ASYNC=True)
    load_tile(queues.second, count, streamed[1], batch, head, token)
