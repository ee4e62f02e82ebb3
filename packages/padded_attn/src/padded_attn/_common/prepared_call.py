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

_Fill: TypeAlias = Callable[[Sequence[Any]], Any]
"""Gives an argument's value in one call, from that call's buffers or from their addresses."""
_Bound: TypeAlias = tuple[Callable[..., object], tuple[Any, ...] | None]
"""A function and its arguments. Without arguments, it takes the call's buffers."""

_MOST_BOUND_CALLS = 4096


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
        if is_interpreted():
            self._steps = [_on_tensors(recorder, _interpreted(step)) for step in recorder.steps]
        else:
            from .compiling import compile_launches

            kernels = iter(compile_launches(recorder, device))
            self._steps = [
                _on_addresses(recorder, step, next(kernels), device)
                if isinstance(step, Launch)
                else _on_tensors(recorder, step)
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
        return [bind(stream, addresses) for bind in call._steps]


def _on_addresses(recorder: Recorder, launch: Launch, kernel: Any, device: torch.device) -> Callable[..., _Bound]:
    def address(view: Tensor) -> _Fill:
        number, offset = recorder.locate(view)
        return lambda addresses: addresses[number] + offset

    fill: Any = _filler(launch.arguments, address)
    with on_device(device):
        public, direct, grid = kernel[launch.grid], internals.direct_binder(kernel), launch.grid

    def bind(stream: int | None, addresses: Sequence[int]) -> _Bound:
        return (public, fill(addresses)) if stream is None or direct is None else direct(grid, stream, fill(addresses))

    return bind


def _on_tensors(recorder: Recorder, step: TorchStep) -> Callable[..., _Bound]:
    def tensor(view: Tensor) -> _Fill:
        number, offset = recorder.locate(view)
        if view is recorder.buffers[number]:
            return lambda buffers: buffers[number].detach()
        return lambda buffers: _viewed_as(view, buffers[number], offset)

    fill: Any = _filler(step.arguments, tensor)
    bound = (lambda buffers: step.function(*fill(buffers)), None)
    return lambda *_: bound


def _interpreted(step: Launch | TorchStep) -> TorchStep:
    if isinstance(step, TorchStep):
        return step
    return TorchStep(functools.partial(step.kernel[step.grid], **step.options), step.arguments)


def _viewed_as(view: Tensor, buffer: Tensor, offset: int) -> Tensor:
    start = (int(buffer.storage_offset()) * buffer.itemsize + offset) // view.itemsize
    return buffer.new_empty(0, dtype=view.dtype).set_(buffer.untyped_storage(), start, view.shape, view.stride())


def _filler(argument: Any, of_tensor: Callable[[Tensor], _Fill]) -> _Fill | None:
    """`None` for an argument that holds no tensor, and so is the same in every call."""
    if type(argument) is Tensor:
        return of_tensor(argument)
    if hasattr(argument, "block_shape"):
        return functools.partial(_rebased, argument, of_tensor(argument.base))
    if not isinstance(argument, tuple):
        return None
    fills = [(index, fill) for index, item in enumerate(argument) if (fill := _filler(item, of_tensor))]

    def filled(sources: Sequence[Any]) -> tuple[Any, ...]:
        items = list(argument)
        for index, fill in fills:
            items[index] = fill(sources)
        return tuple.__new__(type(argument), items)

    return filled if fills else None


def _rebased(descriptor: Any, fill: _Fill, sources: Sequence[Any]) -> Any:
    """A TMA descriptor of other memory. It skips the constructor's checks, which the layout has already passed."""
    base = fill(sources)
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), base=SimpleNamespace(data_ptr=base.__int__) if type(base) is int else base)
    return copy


def _nothing() -> None:
    return None
