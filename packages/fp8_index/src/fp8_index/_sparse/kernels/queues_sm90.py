"""The jobs of the Hopper kernel, and the shared memory between its warpgroups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.attention.splits import share_of
from ..._common.rings import SWIZZLED, UNSWIZZLED, Ring, buffer, make_ring, stage
from .operands import Table, View, find_heads

HALF = gl.constexpr(256)
"""Of the values' features."""
_LOADER_THREADS = gl.constexpr(128)
_WEIGHT_STAGES = gl.constexpr(2)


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


class Queues(NamedTuple):
    queries: Tokens
    keys: Tokens
    weights: Ring
    factors: gl.shared_memory_descriptor
    """One for each head, beside each stage of the weights."""


@gluon.jit
def find_job(work: Work, number: gl.tensor, CONFIG: gl.constexpr) -> Job:
    query, first_head = find_heads(number // work.splits, CONFIG)
    first_tile, tiles = share_of(gl.cdiv(work.picks, CONFIG.block_keys), number % work.splits, work.splits)
    return Job(query, first_head, number % work.splits, first_tile, tiles)


@gluon.jit
def _make_tokens(
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Tokens:
    halves = gl.allocate_shared_memory(DTYPE, [2 * STAGES, ROWS, HALF], SWIZZLED)
    rests: gl.tuple = ()
    if CONFIG.rest_size > 0:
        rests += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, CONFIG.rest_width], SWIZZLED),)
    return Tokens(make_ring(halves, WRITERS, READERS, 2), rests)


@gluon.jit
def make_queues(q: View, pool: View, CONFIG: gl.constexpr) -> Queues:
    gl.static_assert(CONFIG.value_size == 2 * HALF and CONFIG.block_heads == 64, "an adder holds 64 by 256 sums")
    DTYPE: gl.constexpr = q.pointer.dtype.element_ty
    KEY_WRITERS: gl.constexpr = 1 if pool.pointer.dtype.element_ty == gl.uint8 else _LOADER_THREADS
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * CONFIG.block_keys, 16)
    weights = gl.allocate_shared_memory(DTYPE, [_WEIGHT_STAGES, CONFIG.block_heads, CONFIG.block_keys], LAYOUT)
    return Queues(
        _make_tokens(DTYPE, CONFIG.block_heads, 1, _LOADER_THREADS, 1, CONFIG),
        _make_tokens(DTYPE, CONFIG.block_keys, CONFIG.stages, KEY_WRITERS, 2, CONFIG),
        make_ring(weights, 1, 2),
        gl.allocate_shared_memory(gl.float32, [_WEIGHT_STAGES, CONFIG.block_heads], UNSWIZZLED),
    )


@gluon.jit
def parts_of(tokens: Tokens, count: gl.tensor) -> gl.tuple:
    parts = (buffer(tokens.ring, count, 0), buffer(tokens.ring, count, 1))
    if len(tokens.rests) > 0:
        parts += (tokens.rests[0].index(stage(tokens.ring, count)),)
    return parts
