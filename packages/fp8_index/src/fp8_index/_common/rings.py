# A copy of shared/src/kernel_shared/copied/rings.py. Edit that file and run `nox -s sync`.
"""Queues in shared memory from a Hopper kernel's loader to its math warpgroups.

Both sides count the items that have passed.

A barrier orders ordinary loads and stores only among themselves. TMA copies and matmuls reach shared memory by another
path, and can overtake them unless every thread has fenced first. So each operation here that passes a buffer on fences.

That would cost an inner loop up to 2%. There, ONLY_ASYNC promises that nothing but copies, matmuls and `rewrite` has
touched the item's buffer, or that TMA never writes it. The tests' model fails on a broken promise.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

# Later Triton releases renamed it.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor
    """One for each *part* of each stage. A tile whose width is no power of two comes in parts of 64 columns."""
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    # Every barrier must stay in use. Triton would give an unused one's memory to other data, which it then corrupts.
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    buffers: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr, PARTS: gl.constexpr = 1
) -> Ring:
    """A stage is full after WRITERS TMA copies or calls of `publish`, and free after READERS calls of `release`."""
    STAGES: gl.constexpr = buffers.shape[0] // PARTS
    ring = Ring(buffers, _barriers(STAGES, WRITERS), _barriers(STAGES, READERS))
    fence_async_shared()  # TMA will signal the barriers.
    return ring


@gluon.jit
def stage(ring: Ring, count: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    if STAGES & (STAGES - 1) != 0:
        # It is never negative. Without this, Triton 3.6 gives every address in the stage a loop counter of its own,
        # and the five-matmul kernel spills them.
        count = gl.abs(count)
    return (gl.cast(count, gl.uint32) % STAGES).to(gl.int32)


@gluon.jit
def _phase(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (gl.cast(count, gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def buffer(ring: Ring, count: gl.tensor, PART: gl.constexpr = 0) -> gl.shared_memory_descriptor:
    return ring.buffers.index(stage(ring, count) * (ring.buffers.shape[0] // ring.full.shape[0]) + PART)


@gluon.jit
def wait_free(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(stage(ring, count)), _phase(ring, count) ^ 1)


@gluon.jit
def _finish_accesses(ONLY_ASYNC: gl.constexpr) -> None:
    """All that this partition's threads have loaded and stored is done before whatever any of them starts next."""
    if not ONLY_ASYNC:
        fence_async_shared()
    _barrier()


@gluon.jit
def publish(ring: Ring, count: gl.tensor, ONLY_ASYNC: gl.constexpr = False) -> None:
    _finish_accesses(ONLY_ASYNC)  # One thread arrives for all.
    mbarrier.arrive(ring.full.index(stage(ring, count)))


@gluon.jit
def publish_copies(ring: Ring, count: gl.tensor) -> None:
    """Once the copies that the threads have started with `async_copy` have landed. Each thread is one of WRITERS.

    Matmuls read those without a fence, as they do in Triton's own pipelined loops.
    """
    async_copy.mbarrier_arrive(ring.full.index(stage(ring, count)), increment_count=False)


@gluon.jit
def wait_full(ring: Ring, count: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(ring.full.index(stage(ring, count)), _phase(ring, count), pred=wanted)


# On an H100 it takes 2% off the backward pass at heads of 64, and nothing at 128.
@gluon.jit
def pin_next_wait(ring: Ring, count: gl.tensor) -> None:
    """Keeps ptxas 12.8 from moving the next wait for a matmul above the exponentials, which should overlap that matmul.

    The item must have arrived already, so that this costs nothing.
    """
    wait_full(ring, count)


@gluon.jit
def rewrite(ring: Ring, count: gl.tensor, edit: gl.constexpr, arguments: gl.tuple) -> None:
    """Let `edit(buffer, *arguments)` change an item in place, for this partition's later matmuls to read."""
    wait_full(ring, count)
    for part in gl.static_range(ring.buffers.shape[0] // ring.full.shape[0]):
        edit(buffer(ring, count, part), *arguments)
    _finish_accesses(ONLY_ASYNC=False)


@gluon.jit
def release(ring: Ring, count: gl.tensor, ONLY_ASYNC: gl.constexpr = False) -> None:
    """Call it once the matmuls that read the item have been awaited."""
    _finish_accesses(ONLY_ASYNC)
    mbarrier.arrive(ring.free.index(stage(ring, count)))
