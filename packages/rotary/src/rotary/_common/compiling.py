# A copy of shared/src/kernel_shared/copied/compiling.py. Edit that file and run `nox -s sync`.
"""Compiles a call's kernels side by side. Most of that time is spent outside Python, so threads are enough."""

import contextvars
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from .device import on_device
from .internals import variant_of
from .recorder import Launch, Recorder

_COMPILED: dict[Hashable, Any] = {}


def compile_launches(recorder: Recorder, device: torch.device) -> list[Any]:
    """The compiled kernel of each launch. `device` must be current."""
    launches = _launches(recorder)
    variants = [variant_of(launch.kernel, launch.arguments, launch.options) for launch in launches]
    if None in (kernels := [_COMPILED.get(variant) for variant in variants]):
        # In a new context, because Triton's mode does not nest, and stays on if its block is interrupted.
        contextvars.Context().run(_compile_and_load, recorder, device)
        kernels = [_finished(_warm_up(launch)) for launch in launches]  # Any error comes up again here.
        _COMPILED.update({variant: kernel for variant, kernel in zip(variants, kernels, strict=True) if variant})
    return kernels


def _compile_and_load(recorder: Recorder, device: torch.device) -> None:
    with ThreadPoolExecutor() as threads:
        with triton.AsyncCompileMode(threads, ignore_errors=True):
            if not (pending := _start(recorder)):
                return
            later = Recorder(recorder.device, recorder.for_autograd)
            for launcher in recorder.expected:
                launcher(later)
            pending |= _start(later)
        for kernel in pending:  # Triton 3.6 builds a C module for each kernel that it loads.
            threads.submit(_load, kernel, device)


def _start(recorder: Recorder) -> set[Any]:
    kernels = map(_warm_up, _launches(recorder))
    return {kernel for kernel in kernels if isinstance(kernel, triton.FutureKernel)}


def _launches(recorder: Recorder) -> list[Launch]:
    return [step for step in recorder.steps if isinstance(step, Launch)]


def _warm_up(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def _finished(kernel: Any) -> Any:
    return kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel


def _load(kernel: Any, device: torch.device) -> None:
    with on_device(device):
        _finished(kernel)[1, 1, 1]
