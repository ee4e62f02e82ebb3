"""Runs the Hopper kernels under Triton's interpreter, which has no Gluon of its own.

This checks their arithmetic, their protocol and their fences, but not their layouts, or races between the threads of
a warpgroup. The partitions take turns in a seeded random order. Asynchronous work is as unkind as it may be: a copy
spoils its buffer at once and lands only when it is awaited, and a matmul or a store reads its operands only when
it is awaited.
"""

import functools
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype
from triton.tools.tensor_descriptor import TensorDescriptor

from . import fence_model

_SAME_AS_IN_TRITON = (
    "abs associative_scan assume cast cdiv exp2 fma load log2 max maximum min minimum num_programs "
    "program_id static_assert static_range store sum where zeros_like"
)
_WARPGROUP_THREADS = 128
_LAYOUTS = "Blocked DistributedLinear DotOperand NVMMADistributed NVMMAShared Slice SwizzledShared"


class _Turns:
    """Lets one partition's thread run at a time."""

    def __init__(self, partitions: Sequence[Callable[[], None]]) -> None:
        self._partitions = partitions
        self._gates = [threading.Semaphore(0) for _ in partitions]
        self._ready: dict[int, Callable[[], bool]] = dict.fromkeys(range(len(partitions)), lambda: True)
        self._random = random.Random(0)
        self._finished = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._current = 0

    def run(self) -> None:
        for index in range(len(self._partitions)):
            threading.Thread(target=self._main, args=(index,), daemon=True).start()
        self._hand_over()
        self._finished.acquire()
        if self._error is not None:
            raise self._error

    def pause(self, until: Callable[[], bool]) -> None:
        index = self._current
        self._ready[index] = until
        self._hand_over()
        self._gates[index].acquire()

    def _main(self, index: int) -> None:
        self._gates[index].acquire()
        np.seterr(all="ignore")
        try:
            self._partitions[index]()
        except BaseException as error:
            self._error = error
            self._ready.clear()
        self._ready.pop(index, None)
        self._hand_over()

    def _hand_over(self) -> None:
        runnable = [index for index, ready in self._ready.items() if ready()]
        if runnable:
            self._current = self._random.choice(runnable)
            self._gates[self._current].release()
            return
        if self._ready:
            self._error = RuntimeError(f"deadlock: partitions {sorted(self._ready)} wait for ever")
        self._finished.release()


_running: list[_Turns] = []


def _warp_specialize(partitions: Sequence[tuple[Any, tuple[Any, ...]]], *_warps_and_registers: object) -> None:
    fence_model.barrier()
    _running[:] = [_Turns([functools.partial(function, *arguments) for function, arguments in partitions])]
    _running[0].run()


class _Shared:
    """A view of shared memory."""

    def __init__(self, dtype: tl.dtype, data: np.ndarray[Any, Any], accesses: fence_model.Accesses) -> None:
        self.dtype, self.data, self.shape, self.accesses = dtype, data, data.shape, accesses

    def index(self, index: Any) -> "_Shared":
        if not 0 <= _int(index) < self.shape[0]:
            raise IndexError(f"index {_int(index)} is outside shared memory of shape {self.shape}")
        return _Shared(self.dtype, self.data[_int(index)], self.accesses)

    def slice(self, start: Any, length: Any, dim: Any = 0) -> "_Shared":
        index = (*[slice(None)] * _int(dim), slice(_int(start), _int(start) + _int(length)))
        return _Shared(self.dtype, self.data[index], self.accesses)

    def permute(self, order: tuple[int, ...]) -> "_Shared":
        return _Shared(self.dtype, self.data.transpose(order), self.accesses)

    def load(self, _layout: None) -> tl.tensor:
        self.accesses.add("load", self.data)
        return self.read()

    def store(self, values: tl.tensor) -> None:
        self.accesses.add("store", self.data)
        self.write(values)

    def read(self) -> tl.tensor:
        return tl.tensor(TensorHandle(self.data.copy(), self.dtype), tl.block_type(self.dtype, list(self.shape)))

    def write(self, values: tl.tensor) -> None:
        if values.dtype != self.dtype or values.handle.data.shape != self.shape:
            raise TypeError(f"cannot store {values.type} in {self.dtype}{self.shape}")
        self.data[...] = values.handle.data

    def spoil(self) -> "_Shared":
        self.data.view(np.uint8)[...] = 0xFF  # NaN in every float type.
        return self


def _allocate(dtype: tl.dtype, shape: Sequence[Any], _layout: None) -> _Shared:
    sizes = [_int(size) for size in shape]
    if dtype == tl.int64:  # Only barriers have this type.
        return _Shared(dtype, np.full(sizes, None), fence_model.Accesses())
    return _Shared(dtype, np.empty(sizes, _get_np_dtype(dtype)), fence_model.Accesses()).spoil()


class _Barrier:
    def __init__(self, arrivals: int) -> None:
        self.arrivals = self.missing = arrivals
        self.phase = 0
        self.announced_bytes = 0
        self.copies: list[Callable[[], None]] = []

    def arrive(self) -> None:
        if self.missing == 0:
            raise RuntimeError("a barrier had too many arrivals")
        self.missing -= 1
        if not self.copies:
            self._advance()

    def passed(self, phase: int) -> bool:
        if phase == self.phase:
            self._advance()
        return phase != self.phase

    def _advance(self) -> None:
        if self.missing == 0 and self.announced_bytes == 0:
            while self.copies:
                self.copies.pop()()
            self.missing, self.phase = self.arrivals, self.phase ^ 1


def _init(barrier: _Shared, count: Any) -> None:
    barrier.accesses.add("store", barrier.data)
    barrier.data[0] = _Barrier(_int(count))


def _arrive(barrier: _Shared) -> None:
    barrier.data[0].arrive()
    _running[0].pause(lambda: True)


def _expect(barrier: _Shared, size: Any) -> None:
    barrier.data[0].announced_bytes += _int(size)
    barrier.data[0].arrive()


def _wait(barrier: _Shared, phase: Any, pred: Any = True) -> None:
    if pred:
        _running[0].pause(lambda: barrier.data[0].passed(_int(phase)))


def _atomic_add(*arguments: Any, **options: Any) -> tl.tensor:
    _running[0].pause(lambda: True)  # The caller may be polling for another partition.
    return tl.atomic_add(*arguments, **options)


def _async_load(descriptor: Any, coordinates: list[Any], barrier: _Shared, target: _Shared) -> None:
    for written in (barrier, target):
        written.accesses.check("a TMA copy", written.data, writes=True)
    tile = descriptor.load(coordinates).reshape(target.shape)
    barrier.data[0].announced_bytes -= target.spoil().data.nbytes
    barrier.data[0].copies.append(lambda: target.write(tile))


_unpublished_copies: list[Callable[[], None]] = []


def _async_copy(target: _Shared, pointers: tl.tensor, mask: Any = None, **_hints: object) -> None:
    tile = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)
    target.spoil()
    _unpublished_copies.append(lambda: target.write(tile))


def _arrive_after_copies(barrier: _Shared, *, increment_count: Any) -> None:
    """For each thread of the only warpgroup that writes."""
    barrier.data[0].copies += _unpublished_copies
    _unpublished_copies.clear()
    for _ in range(_WARPGROUP_THREADS):
        barrier.data[0].arrive()
    _running[0].pause(lambda: True)


_unread_stores: list[Callable[[], None]] = []


def _async_store(descriptor: Any, coordinates: list[Any], source: _Shared, *, add: bool = False) -> None:
    source.accesses.check("a TMA copy", source.data, writes=False)
    _unread_stores.append(
        lambda: descriptor.store(coordinates, source.read() + descriptor.load(coordinates) if add else source.read())
    )


def _await_stores(_outstanding: int) -> None:
    _running[0].pause(lambda: True)
    while _unread_stores:
        _unread_stores.pop(0)()


def _matmul(left: Any, right: _Shared, accumulator: Any, *, use_acc: bool = True, is_async: bool = False) -> Any:
    for operand in (left, right):
        if isinstance(operand, _Shared):
            operand.accesses.check("a matmul", operand.data, writes=False)

    def finish() -> tl.tensor:
        earlier = accumulator() if callable(accumulator) else accumulator
        return tl.dot(left.read() if isinstance(left, _Shared) else left, right.read(), earlier if use_acc else None)

    return finish if is_async else finish()


def _await_matmuls(_outstanding: int, deps: Sequence[Any]) -> Any:
    results = [value() if callable(value) else value for value in deps]
    return results[0] if len(results) == 1 else tuple(results)


def _int(value: Any) -> int:
    value = value.value if isinstance(value, tl.constexpr) else value
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _nothing(*_: object, **__: object) -> None:
    """Stands for a layout, or for an instruction that only orders accesses."""


def _late(name: str) -> Callable[..., Any]:
    # The interpreter replaces Triton's functions for the length of each launch.
    return lambda *arguments, **options: getattr(tl, name)(*arguments, **options)


def _jit(function: Any = None, **options: Any) -> Any:
    if function is None:
        return functools.partial(_jit, **options)
    kernel = triton.jit(function, **options)
    # The interpreter reads annotations as text, and does not know `gl.constexpr`.
    kernel.rewrite().__annotations__ = {k: v for k, v in function.__annotations__.items() if v is tl.constexpr}
    return kernel


@functools.cache
def install() -> None:
    """Replace Gluon's functions. Call it before any Gluon kernel is imported."""
    from triton.experimental import gluon
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia import hopper as host
    from triton.runtime.interpreter import interpreter_semantic

    language = {name: _late(name) for name in _SAME_AS_IN_TRITON.split()}
    language |= {f"{name}Layout": _nothing for name in _LAYOUTS.split()}
    language |= {
        "allocate_shared_memory": _allocate,
        "arange": lambda start, stop, _layout: tl.arange(start, stop),
        "atomic_add": _atomic_add,
        "barrier": fence_model.barrier,
        "convert_layout": lambda values, _layout: values,
        "full": lambda shape, value, dtype, _layout: tl.full(shape, value, dtype),
        "inline_asm_elementwise": _nothing,
        "to_tensor": lambda value: interpreter_semantic.to_tensor(value),
        "warp_specialize": _warp_specialize,
        "zeros": lambda shape, dtype, _layout: tl.full(shape, 0, dtype),
    }
    vars(gluon.language).update(language)
    vars(gluon).update(jit=_jit, constexpr_function=lambda _: _nothing)
    vars(hopper).update(fence_async_shared=fence_model.fence, warpgroup_mma=_matmul, warpgroup_mma_wait=_await_matmuls)
    vars(hopper.mbarrier).update(MBarrierLayout=_nothing, init=_init, arrive=_arrive, expect=_expect, wait=_wait)
    vars(hopper.tma).update(async_load=_async_load, async_store=_async_store, store_wait=_await_stores)
    vars(hopper.async_copy).update(async_load=_async_copy, mbarrier_arrive=_arrive_after_copies)
    hopper.tma.async_atomic_add = functools.partial(_async_store, add=True)
    host.TensorDescriptor = _Descriptor
    tl.dtype.layout = None


class _Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __init__(self, base: Any, shape: list[int], strides: list[int], block: list[int], _layout: None) -> None:
        super().__init__(base, shape, strides, block)
