"""Asynchronous copies, under one name for every Triton release that the kernels support."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


@builtin
def _async_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Gluon has had it by name only since Triton 3.8."""
    where = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, where, source.handle)


async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_add = getattr(tma, "async_atomic_add", None) or _async_add
# Not the TMA unit's: each thread copies from pointers of its own.
async_gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def await_reads() -> None:
    """Until this warp's stores and additions are done with shared memory."""
    tma.store_wait(0)


@gluon.jit
def fence_global_writes() -> None:
    """Orders the stores and additions that this warp starts against its ordinary accesses to global memory.

    Those started earlier have arrived when it returns.
    """
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; fence.proxy.async.global;", "=r", [], gl.int32, False, 1)
