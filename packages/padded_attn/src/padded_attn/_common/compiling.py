# A copy of shared/src/kernel_shared/copied/compiling.py. Edit that file and run `nox -s sync`.
"""Compiles a call's kernels side by side. Most of that time is spent outside Python, so threads are enough."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from .device import on_device
from .recorder import Launch, Recorder


def compile_launches(recorder: Recorder, device: torch.device) -> list[Any]:
    """The compiled kernel of each launch. `device` must be current."""
    with ThreadPoolExecutor() as threads:
        # In a new context, because Triton's mode does not nest, and stays on if its block is interrupted.
        kernels = contextvars.Context().run(_compile, recorder, threads)
        if not any(isinstance(kernel, triton.FutureKernel) for kernel in kernels):
            return kernels
        # Triton 3.6 builds a C module for each kernel that it loads. An error recurs when its kernel is needed.
        for kernel in set(kernels):
            threads.submit(_load, kernel, device)
        threads.shutdown()
        return [_finished(_warm_up(launch)) for launch in _launches(recorder)]


def _compile(recorder: Recorder, threads: ThreadPoolExecutor) -> list[Any]:
    with triton.AsyncCompileMode(threads, ignore_errors=True):
        kernels = [_warm_up(launch) for launch in _launches(recorder)]
        if any(isinstance(kernel, triton.FutureKernel) for kernel in kernels):
            later = Recorder(recorder.device, recorder.for_autograd)
            for launcher in recorder.expected:
                launcher(later)
            kernels += [_warm_up(launch) for launch in _launches(later)]
    return kernels


def _launches(recorder: Recorder) -> list[Launch]:
    return [step for step in recorder.steps if isinstance(step, Launch)]


def _warm_up(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def _finished(kernel: Any) -> Any:
    return kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel


def _load(kernel: Any, device: torch.device) -> None:
    with on_device(device):
        _finished(kernel)[1, 1, 1]
