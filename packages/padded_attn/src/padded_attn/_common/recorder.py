# A copy of shared/src/kernel_shared/copied/recorder.py. Edit that file and run `nox -s sync`.
"""What a launcher is given in place of a GPU.

A launcher runs once for each layout of its arguments, on *stand-ins*: meta tensors with the real shapes, strides,
dtypes and alignments, but no data. It takes views of them freely, and tells a `Recorder` what to allocate and launch.
So no decision can depend on data or on an address, and the first call runs the very steps that later ones repeat.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .device import DeviceInfo
from .internals import storage_id

ALIGNMENT = 16
"""In bytes. Neither Triton nor a launcher can tell apart addresses that differ by a multiple of it."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class TorchStep(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Recorder:
    def __init__(self, device: DeviceInfo, for_autograd: bool = False) -> None:
        self.device = device
        self.for_autograd = for_autograd
        """Whether an eager backward pass will follow, and be given the workspace that the launcher returns."""
        self.buffers: list[Tensor | None] = []
        """Stand-ins for the arguments, then for the outputs, then for scratch memory."""
        self.steps: list[Launch | TorchStep] = []
        self.written: list[int] = []
        self.expected: list[Callable[[Recorder], object]] = []
        self._numbers: dict[int, int] = {}

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Scratch memory. All of a call's is held from its start to its end."""
        return self._add(torch.empty(shape, dtype=dtype, device="meta"))

    def contiguous(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        copy = self.empty(tensor.shape, tensor.dtype)
        self.run(Tensor.copy_, copy, tensor)
        return copy

    def launch(self, kernel: Any, grid: int | tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """As `kernel[grid](*arguments, **options)`. Tensors may lie in tuples and in TMA descriptors."""
        named = [options.pop(name) for name in kernel.arg_names[len(arguments) :]]
        axes = (grid,) if isinstance(grid, int) else grid
        self.steps.append(Launch(kernel, (*axes, 1, 1)[:3], (*arguments, *named), options))

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        """A step in plain PyTorch, which gets real tensors and writes its result into one of them."""
        self.steps.append(TorchStep(function, arguments))

    def mark_written(self, *arguments: Tensor | None) -> None:
        """Name the caller's tensors that are written.

        Autograd hears of it, since it may have saved one. And the steps are repeated only for calls in which these
        tensors overlap the others as they do now, or not at all.
        """
        self.written += [self.locate(tensor)[0] for tensor in arguments if tensor is not None]

    def expect(self, launcher: Callable[["Recorder"], object]) -> None:
        """If this call has kernels to compile, compile beside them those that `launcher` records."""
        self.expected.append(launcher)

    def stand_in(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            self.buffers.append(None)
            return None
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT // tensor.itemsize
        if offset == 0:
            return self._add(torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))
        padded = torch.empty_strided((2, *shape), (offset, *strides), dtype=tensor.dtype, device="meta")
        return self._add(padded[1])

    def locate(self, view: Tensor) -> tuple[int, int]:
        """The number of the buffer that `view` lies in, and how many bytes after that buffer it starts."""
        number = self._numbers.get(storage_id(view))
        if number is None:
            raise RuntimeError("a launcher may take views, but must allocate and copy through its Recorder")
        buffer: Any = self.buffers[number]
        return number, view.storage_offset() * view.itemsize - buffer.storage_offset() * buffer.itemsize

    def _add(self, buffer: Tensor) -> Tensor:
        self._numbers[storage_id(buffer)] = len(self.buffers)
        self.buffers.append(buffer)
        return buffer
