"""Helpers for the promises that every package makes."""

import contextlib
import functools
import gc
import importlib
import math
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch
from torch.utils._pytree import tree_leaves

from .copied.device import DeviceInfo, device_info

_ATTENTION_KERNELS = ("forward_kernel", "backward_dq_kernel", "backward_dkdv_kernel")


def _copies_of(module: str) -> list[ModuleType]:
    """One module of the shared run-time code, as each package that has been imported carries it."""
    return [
        copy for name, copy in list(sys.modules.items()) if name.endswith((f"._common.{module}", f".copied.{module}"))
    ]


def forget_prepared_calls() -> None:
    """Make every imported package consult its tile tables again."""
    for launch_cache in _copies_of("launch_cache"):
        launch_cache.CALLS.clear()


def compile_only_what_runs() -> None:
    """Stop the imported packages from compiling for calls that they expect, which a test or a sweep will not make."""
    for recorder in _copies_of("recorder"):
        recorder.Recorder.expect = lambda *_: None
    _hash_kernels_in_any_order()


@functools.cache
def _hash_kernels_in_any_order() -> None:
    """Let processes that meet kernels in different orders share Triton's disk cache.

    Triton puts a callee's globals into a kernel's hash only if that callee happens to have been hashed before.
    """
    from triton.runtime.jit import DependenciesFinder

    update_hash = DependenciesFinder._update_hash

    def after_hashing_the_callee(finder: Any, callee: Any) -> None:
        hash(callee.cache_key)
        update_hash(finder, callee)

    DependenciesFinder._update_hash = after_hashing_the_callee


def pretend_device(info: DeviceInfo, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make every imported package choose its kernels and tiles for `info`."""
    for launch_cache in _copies_of("launch_cache"):
        monkeypatch.setattr(launch_cache, "device_info", lambda _: info)
    forget_prepared_calls()


def imitate_consumer_card() -> None:
    """From now on, make every imported package run as it would on an sm86 card, whatever GPU there is.

    They take its kernels and tiles, decode FP8 in software, and multiply without Hopper's warpgroup instructions.
    """
    os.environ["DISABLE_MMA_V3"] = "1"
    # A compiled graph holds sizes that follow from the tiles, and Inductor tells its GPUs apart only by name.
    torch.compiler.config.cache_key_tag = "consumer card"
    for device in _copies_of("device"):
        vars(device)["DeviceInfo"] = _as_consumer_card
        device.device_info.cache_clear()
    forget_prepared_calls()


def _as_consumer_card(vendor: Any, _capability: object, shared_memory: int, multiprocessors: int) -> DeviceInfo:
    return DeviceInfo(vendor, (8, 6), min(shared_memory, 101_376), multiprocessors)


def runs_hopper_kernels(device: torch.device) -> bool:
    """The CPU does, through `gluon_model`."""
    return device.type == "cpu" or device_info(device).is_hopper


def prefer_family(family: str, tuning: ModuleType, device: torch.device, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make an attention package use its "portable" kernels, or its "pipelined" Hopper ones wherever they can run."""
    tables = importlib.import_module(".._common.attention.tables", tuning.__package__)
    for module in (tables, tuning):
        monkeypatch.setattr(
            module, "suits_pipeline", lambda problem, *_: problem.can_pipeline and family == "pipelined", False
        )
    monkeypatch.setattr(tuning, "MOST_PIPELINED_PADDING", math.inf, raising=False)
    forget_prepared_calls()
    if family == "pipelined" and device.type == "cpu":
        pretend_device(DeviceInfo("nvidia", (9, 0), shared_memory=0, multiprocessors=2), monkeypatch)
    elif family == "pipelined" and not device_info(device).is_hopper:
        pytest.skip("needs a Hopper GPU")


def force_family(family: str, tuning: ModuleType, device: torch.device, monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """`prefer_family`, but a launch from the other family fails the test. The list gains each launch from this one."""
    prefer_family(family, tuning, device, monkeypatch)
    launched: list[str] = []

    def check(name: str) -> None:
        if name.removesuffix("_sm90") in _ATTENTION_KERNELS:
            if name.endswith("_sm90") != (family == "pipelined"):
                pytest.fail(f"a test of the {family} kernels launched {name}")
            launched.append(name)

    watch_launches(check, monkeypatch)
    return launched


def watch_launches(watcher: Callable[[str], object], monkeypatch: pytest.MonkeyPatch) -> None:
    """Give `watcher` the name of each kernel that the imported packages launch, on a GPU or not."""

    def watched(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(prepared: Any, *tensors: torch.Tensor) -> Any:
            for kernel in prepared.kernels:
                watcher(kernel.fn.__name__)
            return stock(prepared, *tensors)

        return call

    for module in _copies_of("prepared_call"):
        monkeypatch.setattr(module.PreparedCall, "__call__", watched(module.PreparedCall.__call__))


@contextlib.contextmanager
def recorded_preparations() -> Iterator[list[Any]]:
    """Collect the `Recorder` of each call that the imported packages prepare. A call that was known adds none."""
    recorders: list[Any] = []

    def noting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(recorder: Any, *arguments: Any) -> Any:
            recorders.append(recorder)
            return stock(recorder, *arguments)

        return prepare

    with pytest.MonkeyPatch.context() as monkeypatch:
        for launch_cache in _copies_of("launch_cache"):
            monkeypatch.setattr(launch_cache, "PreparedCall", noting(launch_cache.PreparedCall))
        yield recorders


def output_and_grads(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], grad_output: torch.Tensor
) -> list[torch.Tensor]:
    """`function(*inputs)`, followed by the gradient of each input. The inputs keep their strides."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output.dtype))]


def assert_same_bits(actual: Any, expected: Any) -> None:
    """Compare two tensors, or two nests of tensors, bit for bit."""
    for index, (got, wanted) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda why, i=index: f"[{i}] {why}")  # type: ignore[misc]


def spread_out(tensor: torch.Tensor, axis: int, stride: int = 1 << 30) -> torch.Tensor:
    """A copy of `tensor` whose slices along `axis` lie `stride` elements apart, to overflow 32-bit offsets.

    The memory in between is never touched, so on the CPU it costs nothing.
    """
    strides = list(tensor.select(axis, 0).clone(memory_format=torch.contiguous_format).stride())
    strides.insert(axis % tensor.ndim, stride)
    elements = (tensor.shape[axis] - 1) * stride + tensor.select(axis, 0).numel()
    storage = torch.UntypedStorage(elements * tensor.itemsize, device=tensor.device)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides).copy_(tensor)


def scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor` with its axes reversed in memory, gaps between its elements, and a misaligned start."""
    buffer = tensor.new_empty((*reversed(tensor.shape), 3))
    return buffer[..., 1].permute(*reversed(range(tensor.ndim))).copy_(tensor)


def captured(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Capture `call` in a CUDA graph, which fails if it synchronises. Each replay rewrites the returned result."""
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        call()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def on_side_stream(call: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """Call on a new stream with inputs that arrive late, so that a launch on any other stream reads them too soon."""
    late_inputs = [torch.zeros_like(tensor) for tensor in inputs]
    call(*late_inputs)  # Compiling would outlast the delay.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for late, tensor in zip(late_inputs, inputs, strict=True):
            late.copy_(tensor)
        result = call(*late_inputs)
    torch.cuda.synchronize()
    return result


def on_new_thread(call: Callable[[], Any]) -> Any:
    """Call on a thread that has not used the GPU. Memory comes from the cache, so nothing else gives it a context."""
    call()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def peak_bytes(call: Callable[[], object]) -> int:
    """The most GPU memory that `call` holds at once, beyond what was allocated before it."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    # Autograd's own thread can outlast a backward pass, and would free its gradients during the next measurement.
    with torch.autograd.set_multithreading_enabled(False):
        call()
    return torch.cuda.max_memory_allocated() - before


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile` with one graph and dynamic shapes. On the CPU it skips Inductor, which needs a C++ compiler."""
    torch.compiler.reset()
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend, **options)


@contextlib.contextmanager
def recorded_compiles() -> Iterator[list[str]]:
    """Collect the name of each kernel variant that this process has not used before. GPU only."""
    import triton

    names: list[str] = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: names.append(fn.name)
        yield names


def vendored(package: ModuleType, folder: Path) -> ModuleType:
    """Copy a package's source under a new parent package and a new name, and import that copy."""
    parent = folder / f"host_{uuid.uuid4().hex}"
    shutil.copytree(package.__path__[0], parent / "renamed", ignore=shutil.ignore_patterns("__pycache__"))
    (parent / "__init__.py").touch()
    sys.path.insert(0, str(folder))
    try:
        importlib.invalidate_caches()
        copy = importlib.import_module(f"{parent.name}.renamed")
    finally:
        sys.path.remove(str(folder))
    if any(device.DeviceInfo is _as_consumer_card for device in _copies_of("device")):
        imitate_consumer_card()
    return copy
