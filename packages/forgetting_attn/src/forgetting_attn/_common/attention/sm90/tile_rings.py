# A copy of shared/src/kernel_shared/copied/attention/sm90/tile_rings.py. Edit that file and run `nox -s sync`.
"""Rings whose items are tiles of tokens, which the TMA unit copies."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...copies import async_load
from ...rings import SWIZZLED, Ring, buffer, make_ring, stage, wait_free
from ..config import part_width

_part_width = triton.constexpr_function(part_width)


@gluon.jit
def tile_ring(
    descriptor: tma.tensor_descriptor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    WIDTH: gl.constexpr = _part_width(COLUMNS)
    gl.static_assert(
        descriptor.dtype.primitive_bitwidth == 16 and WIDTH >= 64, "a row must fill the swizzle's 128 bytes"
    )
    PARTS: gl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    buffers = gl.allocate_shared_memory(descriptor.dtype, [STAGES * PARTS, ROWS, WIDTH], SWIZZLED)
    return make_ring(buffers, WRITERS, READERS, PARTS)


@gluon.jit
def load_tile(
    ring: Ring, count: gl.tensor, descriptor: tma.tensor_descriptor, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    """Start copying a tile as soon as its stage is free. Whatever lies outside the tensor arrives as zeros."""
    wait_free(ring, count)
    full = ring.full.index(stage(ring, count))
    PARTS: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0]
    mbarrier.expect(full, PARTS * descriptor.block_type.nbytes)
    for part in gl.static_range(PARTS):
        async_load(descriptor, [batch, head, token, part * ring.buffers.shape[2]], full, buffer(ring, count, part))
