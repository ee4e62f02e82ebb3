# A copy of shared/src/kernel_shared/copied/prepared_call.py. Edit that file and run `nox -s sync`.
"""Repeats the steps that a launcher recorded, on any tensors of the same layouts.

In a model these steps run with the processor's caches cold, where each line of Python costs several times what it does
in a loop. So each step is turned into one expression, such as

    lambda c, buffers, at, stream: c[0](c[1], stream, (at[0], c[2], c[3]), at[5] + c[4], c[5])

in which `at` holds the addresses of a call's buffers, and `c` all that is the same in every call.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import internals
from .device import on_device
from .interpreter import is_interpreted
from .recorder import Launch, Recorder, TorchStep

_Step: TypeAlias = Callable[[Sequence[Tensor | None], Sequence[int], int], object]
"""Takes a call's buffers, their addresses, and the handle of the current stream."""


class PreparedCall:
    """Takes the real arguments, and returns the buffers that `results` numbers. It is made with `device` current."""

    def __init__(self, recorder: Recorder, arguments: int, results: Sequence[int], device: torch.device) -> None:
        self.kernels = [launch.kernel for launch in recorder.launches]
        """What each call launches."""
        self._gpu = device.index if device.type == "cuda" else None
        self._results, self._written = results, recorder.written
        self._allocators = [
            _nothing if like is None else internals.allocator(like, device) for like in recorder.buffers[arguments:]
        ]
        compiled: list[Any] = []
        if not is_interpreted():
            from .compiling import compile_launches

            compiled = compile_launches(recorder, device)
        self._steps = [_step(recorder, step, compiled, device) for step in recorder.steps]

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        gpu = self._gpu
        if gpu is not None and gpu != internals.current_gpu():
            with torch.cuda.device(gpu):
                return self(*tensors)
        buffers: list[Any] = [*tensors, *[allocate() for allocate in self._allocators]]
        if self._written:
            increment_version([buffers[number] for number in self._written])
        addresses = [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
        stream = 0 if gpu is None else internals.current_stream(gpu)
        for step in self._steps:
            step(buffers, addresses, stream)
        return tuple([buffers[number] for number in self._results])


def _step(recorder: Recorder, step: Launch | TorchStep, compiled: list[Any], device: torch.device) -> _Step:
    """A launch takes the first of the `compiled` kernels, unless they are interpreted."""
    if isinstance(step, TorchStep):
        return _expression(recorder, *step, by_address=False)
    if is_interpreted():
        launch = functools.partial(step.kernel[step.grid], **step.options)
        return _expression(recorder, launch, step.arguments, by_address=False)
    kernel = compiled.pop(0)
    if direct := internals.direct_launch(kernel, step.grid, step.arguments):
        return _expression(recorder, *direct, by_address=True)
    launch = functools.partial(_launch_publicly, kernel[step.grid], device)
    return _expression(recorder, launch, step.arguments, by_address=False)


def _launch_publicly(launch: Callable[..., object], device: torch.device, *arguments: Any) -> None:
    with on_device(device):
        launch(*arguments)


def _expression(
    recorder: Recorder, function: Callable[..., object], arguments: Sequence[Any], by_address: bool
) -> _Step:
    """`function(*arguments)`, with each stand-in replaced by the real tensor or by its address."""
    constants: list[Any] = []

    def constant(value: object) -> str:
        constants.append(value)
        return f"c[{len(constants) - 1}]"

    def call(function: Callable[..., object], *sources: str) -> str:
        return f"{constant(function)}({', '.join(sources)})"

    def source(value: Any) -> str:
        if type(value) is Tensor:
            number, offset = recorder.locate(value)
            if not by_address and value is recorder.buffers[number]:
                return f"buffers[{number}].detach()"
            if not by_address:
                return call(_view, constant(value), f"buffers[{number}]", constant(offset))
            return f"at[{number}] + {constant(offset)}" if offset else f"at[{number}]"
        if value is internals.STREAM:
            return "stream"
        if isinstance(value, internals.TensorMap):
            return call(internals.encode_tensor_map, source(value.base), constant(value.layout))
        if isinstance(value, tuple) and _varies(value):
            items = f"({', '.join(map(source, value))},)"
            return items if by_address else call(tuple.__new__, constant(type(value)), items)
        return call(_rebased, constant(value), source(value.base)) if _varies(value) else constant(value)

    body = call(function, *map(source, arguments))
    return functools.partial(_function(body), tuple(constants))


def _varies(value: Any) -> bool:
    """Whether it holds a stand-in. A TMA descriptor does so as its `base`."""
    if type(value) in (int, float, bool, str):
        return False
    return any(map(_varies, value)) if isinstance(value, tuple) else type(getattr(value, "base", value)) is Tensor


@functools.cache
def _function(body: str) -> Callable[..., object]:
    """The text holds only names and positions, never a value, so all lengths share it."""
    return eval(f"lambda c, buffers, at, stream: {body}", {})


def _view(like: Tensor, buffer: Tensor, offset: int) -> Tensor:
    start = (int(buffer.storage_offset()) * buffer.itemsize + offset) // like.itemsize
    if like.dtype == buffer.dtype:
        return buffer.detach().as_strided(like.shape, like.stride(), start)
    return buffer.new_empty(0, dtype=like.dtype).set_(buffer.untyped_storage(), start, like.shape, like.stride())


def _rebased(descriptor: Any, base: Tensor) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base = base
    return descriptor


def _nothing() -> None:
    return None
