# A copy of shared/src/kernel_shared/copied/prepared_call.py. Edit that file and run `nox -s sync`.
"""Repeats the steps that a launcher recorded, on any tensors of the same layouts."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import internals
from .device import on_device
from .interpreter import is_interpreted
from .recorder import Launch, Recorder, TorchStep

_Places: TypeAlias = tuple[tuple[Any, ...], ...]
"""Where a tuple of arguments holds tensors. Each entry is (index, buffer, byte offset, the places within a tuple).

They are plain tuples of integers, which the garbage collector stops visiting. A job with new lengths makes thousands.
"""
_Bound: TypeAlias = tuple[Callable[..., object], tuple[Any, ...] | None]
"""A function and its arguments. Without arguments, it takes the call's buffers."""

_MOST_BOUND_CALLS = 4096
_CONSTANTS = frozenset((int, float, bool, str, type(None)))


class PreparedCall:
    """Takes the real arguments, and returns the buffers that `results` numbers."""

    def __init__(self, recorder: Recorder, arguments: int, results: Sequence[int], device: torch.device) -> None:
        launches = [step for step in recorder.steps if isinstance(step, Launch)]
        self.kernels = [launch.kernel for launch in launches]
        self._device, self._gpu = device, device.index if device.type == "cuda" else None
        self._stream = _nothing if self._gpu is None else internals.stream_getter(self._gpu)
        self._results, self._written = results, recorder.written
        self._allocators = [
            _nothing if like is None else internals.allocator(like, device) for like in recorder.buffers[arguments:]
        ]
        self._steps: Sequence[_KernelStep | _TorchStep]
        if is_interpreted():
            self._steps = [_TorchStep(recorder, _interpreted(step)) for step in recorder.steps]
            return
        from .compiling import compile_launches

        with on_device(device):
            kernels = iter(compile_launches(recorder, device))
            self._steps = [
                _KernelStep(recorder, step, next(kernels)) if isinstance(step, Launch) else _TorchStep(recorder, step)
                for step in recorder.steps
            ]

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        if self._gpu is not None and self._gpu != internals.current_gpu():
            with torch.cuda.device(self._gpu):
                return self(*tensors)
        buffers: list[Any] = [*tensors, *[allocate() for allocate in self._allocators]]
        if self._written:
            increment_version([buffers[number] for number in self._written])
        addresses = [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
        for function, arguments in _bound_steps(self, self._stream(), *addresses):
            if arguments is None:
                function(buffers)
            else:
                function(*arguments)
        return tuple([buffers[number] for number in self._results])


@functools.lru_cache(_MOST_BOUND_CALLS)
def _bound_steps(call: PreparedCall, stream: int | None, *addresses: int) -> list[_Bound]:
    """A loop gets the same addresses again from PyTorch's allocator, and then even its TMA descriptors are ready."""
    with on_device(call._device):
        return [step.bind(stream, addresses) for step in call._steps]


class _KernelStep:
    def __init__(self, recorder: Recorder, launch: Launch, kernel: Any) -> None:
        self._kernel, self._grid, self._direct = kernel, launch.grid, internals.direct_binder(kernel)
        self._arguments, self._places = launch.arguments, _places(recorder, launch.arguments)

    def bind(self, stream: int | None, addresses: Sequence[int]) -> _Bound:
        arguments = _filled(self._arguments, self._places, addresses, _address)
        if stream is None or self._direct is None:
            return self._kernel[self._grid], arguments
        return self._direct(self._grid, stream, arguments)


class _TorchStep:
    def __init__(self, recorder: Recorder, step: TorchStep) -> None:
        self._step, self._places = step, _places(recorder, step.arguments)

    def bind(self, *_: object) -> _Bound:
        return self._run, None

    def _run(self, buffers: Sequence[Tensor]) -> None:
        self._step.function(*_filled(self._step.arguments, self._places, buffers, _view))


def _interpreted(step: Launch | TorchStep) -> TorchStep:
    if isinstance(step, TorchStep):
        return step
    return TorchStep(functools.partial(step.kernel[step.grid], **step.options), step.arguments)


def _places(recorder: Recorder, arguments: tuple[Any, ...]) -> _Places:
    places: list[tuple[Any, ...]] = []
    for index, argument in enumerate(arguments):
        if type(argument) in _CONSTANTS:
            continue
        if isinstance(argument, tuple):
            if inner := _places(recorder, argument):
                places.append((index, None, None, inner))
        elif type(tensor := getattr(argument, "base", argument)) is Tensor:  # A TMA descriptor has a base.
            places.append((index, *recorder.locate(tensor), None))
    return tuple(places)


def _filled(
    arguments: tuple[Any, ...], places: _Places, sources: Sequence[Any], real: Callable[[Tensor, Any, int], Any]
) -> tuple[Any, ...]:
    """`arguments`, with each stand-in replaced by `real(stand-in, its buffer's entry in sources, byte offset)`."""
    items = list(arguments)
    for index, number, offset, inner in places:
        item = items[index]
        if inner is not None:
            items[index] = _filled(item, inner, sources, real)
        elif type(item) is Tensor:
            items[index] = real(item, sources[number], offset)
        else:
            items[index] = _rebased(item, real(item.base, sources[number], offset))
    return tuple.__new__(type(arguments), items)


def _address(_stand_in: Tensor, start: int, offset: int) -> int:
    return start + offset


def _view(like: Tensor, buffer: Tensor, offset: int) -> Tensor:
    start = (int(buffer.storage_offset()) * buffer.itemsize + offset) // like.itemsize
    if like.dtype == buffer.dtype:
        return buffer.detach().as_strided(like.shape, like.stride(), start)
    return buffer.new_empty(0, dtype=like.dtype).set_(buffer.untyped_storage(), start, like.shape, like.stride())


def _rebased(descriptor: Any, base: Tensor | int) -> Any:
    """A TMA descriptor of other memory. It skips the constructor's checks, which the layout has already passed."""
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), base=SimpleNamespace(data_ptr=base.__int__) if type(base) is int else base)
    return copy


def _nothing() -> None:
    return None
