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

_PLAIN = frozenset((int, float, bool, str, type(None)))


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
    writer = _Writer(recorder, by_address)
    body = writer.call(function, *map(writer.source, arguments))
    return functools.partial(_function(body), tuple(writer.constants))


class _Writer:
    def __init__(self, recorder: Recorder, by_address: bool) -> None:
        self._recorder, self._by_address = recorder, by_address
        self.constants: list[Any] = []

    def constant(self, value: object) -> str:
        self.constants.append(value)
        return f"c[{len(self.constants) - 1}]"

    def call(self, function: Callable[..., object], *sources: str) -> str:
        return f"{self.constant(function)}({', '.join(sources)})"

    def source(self, value: Any) -> str:
        if not _varies(value):
            return "stream" if value is internals.STREAM else self.constant(value)
        if type(value) is Tensor:
            return self._tensor(value)
        if type(value) is internals.TensorMap:
            return self.call(internals.encode_tensor_map, self._tensor(value.base), self.constant(value.layout))
        if not isinstance(value, tuple):
            return self.call(_rebased, self.constant(value), self._tensor(value.base))
        items = f"({', '.join(map(self.source, value))},)"
        return items if self._by_address else self.call(tuple.__new__, self.constant(type(value)), items)

    def _tensor(self, view: Tensor) -> str:
        number, offset = self._recorder.locate(view)
        if self._by_address:
            return f"at[{number}] + {self.constant(offset)}" if offset else f"at[{number}]"
        if view is self._recorder.buffers[number]:
            return f"buffers[{number}].detach()"
        return self.call(_view, self.constant(view), f"buffers[{number}]", self.constant(offset))


def _varies(value: Any) -> bool:
    """Whether it holds a stand-in. A TMA descriptor does so as its `base`."""
    if type(value) in _PLAIN:
        return False
    if isinstance(value, tuple):
        return any(map(_varies, value))
    return type(value) is Tensor or type(getattr(value, "base", None)) is Tensor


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
