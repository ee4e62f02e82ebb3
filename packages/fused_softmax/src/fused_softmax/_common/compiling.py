# A copy of shared/src/kernel_shared/copied/compiling.py. Edit that file and run `nox -s sync`.
"""Compiles a call's kernels side by side.

Triton's front end is Python, so the kernels take turns in it, in the order of their launches. The other four fifths of
the work run outside the interpreter's lock, on a thread for each kernel.
"""

import contextlib
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from . import internals
from .device import on_device
from .recorder import Launch, Recorder

_COMPILED: dict[Hashable, Any] = {}


def compile_launches(recorder: Recorder, device: torch.device) -> list[Any]:
    """The compiled and loaded kernel of each launch. `device` must be current."""
    if not internals.is_known_triton():
        return [_load(_warm_up(launch)) for launch in recorder.launches]
    variants = _variants(recorder)
    if None not in (kernels := [_COMPILED.get(variant) for variant, _ in variants]):
        return kernels
    later = Recorder(recorder.device, recorder.for_autograd)
    for launcher in recorder.expected:
        launcher(later)
    with internals.launcher_lock():
        with contextlib.suppress(RuntimeError):  # Python starts no pool of threads once the main one has returned.
            for variant, compiling in _compile_side_by_side(dict(variants + _variants(later)), device).items():
                with contextlib.suppress(Exception):
                    _COMPILED[variant] = _load(compiling.result())
        # Whatever failed there is tried again here, where its error reaches the caller.
        return [_COMPILED.get(variant) or _load(_warm_up(launch)) for variant, launch in variants]


def _variants(recorder: Recorder) -> list[tuple[Hashable, Launch]]:
    return [(internals.variant_of(x.kernel, x.arguments, x.options), x) for x in recorder.launches]


def _compile_side_by_side(launches: dict[Hashable, Launch], device: torch.device) -> dict[Hashable, Future[Any]]:
    def compile_one(variant: Hashable, turn_ended: threading.Event) -> Any:
        try:
            with on_device(device):
                internals.after_front_end(launches[variant].kernel, turn_ended.set)
                kernel = _warm_up(launches[variant])
                turn_ended.set()  # A kernel from the disk cache never met the front end.
                internals.build_launcher(kernel)
                return kernel
        finally:
            turn_ended.set()

    compiled = {}
    with ThreadPoolExecutor() as threads:
        for variant in [each for each in launches if each not in _COMPILED]:
            turn_ended = threading.Event()
            compiled[variant] = threads.submit(compile_one, variant, turn_ended)
            turn_ended.wait()
    return compiled


def _warm_up(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def _load(kernel: Any) -> Any:
    """Never beside another thread's: see `launcher_lock`."""
    kernel[1, 1, 1]
    return kernel
