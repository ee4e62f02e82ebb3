"""The matmuls of a math warpgroup.

Triton's tensors have sizes that are powers of two. So that a head of 80 or 192 does not cost as much as one of 128 or
256, its features come as a tuple of *parts*: 64 + 16, or 64 + 64 + 64. Each part's matmul is awaited as one of its own.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...layouts import as_rows_of, result_layout
from ...rings import Ring, buffer, release, wait_full
from .warpgroup import as_operand, zeros


class Resident(NamedTuple):
    """A warpgroup's resident tile."""

    parts: gl.tuple
    """In registers, or else in shared memory."""
    ring: Ring
    count: gl.tensor


@triton.constexpr_function
def _part_columns(columns: int, first: int, width: int) -> int:
    return min(width, columns - first)


@gluon.jit
def unhoisted(count: gl.tensor, step: gl.tensor) -> gl.tensor:
    """`count`, but seeming to depend on a loop's `step`, which is never negative.

    Otherwise Triton 3.6 computes a resident tile's matmul descriptors before the loop, and holds them in up to 32
    registers of every thread. Within the loop they take only the warp's uniform registers.
    """
    return count + (step >> 31)


@gluon.jit
def tile_part(ring: Ring, count: gl.tensor, PART: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    part = buffer(ring, count, PART)
    if part.shape[1] > COLUMNS:
        part = part.slice(0, COLUMNS, 1)
    return part


@gluon.jit
def tile_parts(ring: Ring, count: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = ring.buffers.shape[2]
    parts: gl.tuple = ()
    for first in gl.static_range(0, COLUMNS, WIDTH):
        parts += (tile_part(ring, count, first // WIDTH, _part_columns(COLUMNS, first, WIDTH)),)
    return parts


@gluon.jit
def zero_totals(ring: Ring, COLUMNS: gl.constexpr) -> gl.tuple:
    """For sums of products with the tiles of `ring`."""
    WIDTH: gl.constexpr = ring.buffers.shape[2]
    parts: gl.tuple = ()
    for first in gl.static_range(0, COLUMNS, WIDTH):
        parts += (zeros(_part_columns(COLUMNS, first, WIDTH)),)
    return parts


@gluon.jit
def scale_rows(totals: gl.tuple, factors: gl.tensor) -> gl.tuple:
    return [part * as_rows_of(factors, part) for part in totals]


@gluon.jit
def take_resident(ring: Ring, count: gl.tensor, COLUMNS: gl.constexpr, CONFIG: gl.constexpr) -> Resident:
    """End its use with `drop_resident`."""
    wait_full(ring, count)
    parts = tile_parts(ring, count, COLUMNS)
    if CONFIG.in_registers:
        parts = [part.load(gl.DotOperandLayout(0, result_layout(CONFIG.block_streamed), 2)) for part in parts]
        release(ring, count)
    return Resident(parts, ring, count)


@gluon.jit
def drop_resident(resident: Resident, CONFIG: gl.constexpr) -> None:
    if not CONFIG.in_registers:
        release(resident.ring, resident.count)


@gluon.jit
def start_product(resident: Resident, ring: Ring, count: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Start multiplying by the transpose of a streamed tile that has arrived."""
    pending = zeros(ring.buffers.shape[1])
    for part in gl.static_range(len(resident.parts)):
        left = resident.parts[part]
        if not CONFIG.in_registers:
            left = tile_part(resident.ring, unhoisted(resident.count, count), part, left.shape[1])
        right = tile_part(ring, count, part, left.shape[1]).permute((1, 0))
        pending = warpgroup_mma(left, right, pending, use_acc=part > 0, is_async=True)
    return pending


@gluon.jit
def start_adding(totals: gl.tuple, factors: gl.tensor, ring: Ring, count: gl.tensor) -> gl.tuple:
    """Start adding `factors`, which is `as_operand`, times a streamed tile that has arrived."""
    pending: gl.tuple = ()
    for part in gl.static_range(len(totals)):
        left = as_operand(factors, factors.dtype, totals[part])
        pending += (
            warpgroup_mma(left, tile_part(ring, count, part, totals[part].shape[1]), totals[part], is_async=True),
        )
    return pending


@gluon.jit
def await_totals(pending: gl.tuple, held: gl.tuple) -> tuple[gl.tuple, gl.tuple]:
    """Wait for every matmul. What is `held` keeps its registers until then, as their operands must, and comes back."""
    results = warpgroup_mma_wait(0, deps=pending + held)
    return results[: len(pending)], results[len(pending) :]
