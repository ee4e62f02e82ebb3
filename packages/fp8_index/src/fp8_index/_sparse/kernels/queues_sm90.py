"""The jobs of the Hopper kernels, and the shared memory between their warpgroups.

One program stays on each multiprocessor, and takes jobs of 64 heads of one query in rotation. A job's result alone
fills half of the registers, so four warpgroups have a task each. The *loader* gathers keys. The *scorer* multiplies
them by the queries, and sends on *weights* for each tile. Two more warpgroups each multiply those by half of the
features.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.attention.splits import share_of
from ..._common.rings import SWIZZLED, UNSWIZZLED, Ring, buffer, make_ring, stage
from .operands import Table, View, find_heads

HEADS = gl.constexpr(64)
HALF = gl.constexpr(256)
"""Of the values' features."""
_LOADER_THREADS = gl.constexpr(128)


class Work(NamedTuple):
    indices: Table
    pool_rows: gl.tensor
    picks: gl.tensor
    splits: gl.tensor
    jobs: gl.tensor


class Job(NamedTuple):
    query: gl.tensor
    first_head: gl.tensor
    split: gl.tensor
    first_tile: gl.tensor
    tiles: gl.tensor


class Tokens(NamedTuple):
    ring: Ring
    """Its parts are the two halves."""
    rests: gl.tuple
    """Buffers for the rest of the features, if there are any."""


class Weights(NamedTuple):
    ring: Ring
    factors: gl.shared_memory_descriptor
    """One for each head, beside each stage."""


@gluon.jit
def find_job(work: Work, number: gl.tensor, CONFIG: gl.constexpr) -> Job:
    query, first_head = find_heads(number // work.splits, CONFIG)
    first_tile, tiles = share_of(gl.cdiv(work.picks, CONFIG.block_keys), number % work.splits, work.splits)
    return Job(query, first_head, number % work.splits, first_tile, tiles)


@gluon.jit
def _make_tokens(
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    REST: gl.constexpr,
    STAGES: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Tokens:
    halves = gl.allocate_shared_memory(DTYPE, [2 * STAGES, ROWS, HALF], SWIZZLED)
    rests: gl.tuple = ()
    if REST > 0:
        rests += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, REST], SWIZZLED),)
    return Tokens(make_ring(halves, WRITERS, READERS, 2), rests)


@gluon.jit
def make_heads(view: View, REST: gl.constexpr, READERS: gl.constexpr) -> Tokens:
    """For a job's queries, or for the gradient of its output."""
    return _make_tokens(view.pointer.dtype.element_ty, HEADS, REST, 1, _LOADER_THREADS, READERS)


@gluon.jit
def make_keys(q: View, pool: View, READERS: gl.constexpr, CONFIG: gl.constexpr) -> Tokens:
    gl.static_assert(CONFIG.value_size == 2 * HALF and CONFIG.block_heads == HEADS, "the tiles have fixed sizes")
    WRITERS: gl.constexpr = 1 if pool.pointer.dtype.element_ty == gl.uint8 else _LOADER_THREADS
    return _make_tokens(
        q.pointer.dtype.element_ty, CONFIG.block_keys, CONFIG.rest_size, CONFIG.stages, WRITERS, READERS
    )


@gluon.jit
def make_weights(q: View, STEP: gl.constexpr) -> Weights:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * STEP, 16)
    STAGES: gl.constexpr = 64 // STEP  # All that is left of shared memory.
    tiles = gl.allocate_shared_memory(q.pointer.dtype.element_ty, [STAGES, HEADS, STEP], LAYOUT)
    return Weights(make_ring(tiles, 1, 2), gl.allocate_shared_memory(gl.float32, [STAGES, HEADS], UNSWIZZLED))


@gluon.jit
def factors_of(weights: Weights, count: gl.tensor) -> gl.shared_memory_descriptor:
    return weights.factors.index(stage(weights.ring, count))


@gluon.jit
def parts_of(tokens: Tokens, count: gl.tensor) -> gl.tuple:
    parts: gl.tuple = (buffer(tokens.ring, count, 0), buffer(tokens.ring, count, 1))
    if len(tokens.rests) > 0:
        parts += (tokens.rests[0].index(stage(tokens.ring, count)),)
    return parts


@gluon.jit
def resident_parts(tokens: Tokens, step: gl.tensor) -> gl.tuple:
    """Of a ring of one stage. They seem to depend on `step`, or Triton would hold their descriptors in registers."""
    buffers = tokens.ring.buffers
    parts: gl.tuple = (buffers.index(step >> 31), buffers.index((step >> 31) + 1))
    if len(tokens.rests) > 0:
        parts += (tokens.rests[0].index(step >> 31),)
    return parts
