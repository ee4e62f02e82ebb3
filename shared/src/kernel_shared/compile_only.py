"""Compiles kernels for a GPU that is not there, and reports their use of registers and shared memory.

Needs TRITON_INTERPRET unset. Calls take CPU tensors and leave their outputs unwritten.
"""

import contextlib
import importlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from .barriers import unused_barriers
from .copied.device import DeviceInfo
from .loops import count_dropped_values
from .sass import matmuls_with_unset_descriptors, sums_of_unwritten_registers
from .testing import forget_prepared_calls

GPUS = {
    "sm80": DeviceInfo("nvidia", (8, 0), shared_memory=166_912, multiprocessors=108),
    "sm86": DeviceInfo("nvidia", (8, 6), shared_memory=101_376, multiprocessors=82),
    "sm89": DeviceInfo("nvidia", (8, 9), shared_memory=101_376, multiprocessors=128),
    "sm90": DeviceInfo("nvidia", (9, 0), shared_memory=232_448, multiprocessors=132),
    "sm100": DeviceInfo("nvidia", (10, 0), shared_memory=232_448, multiprocessors=148),
    "sm120": DeviceInfo("nvidia", (12, 0), shared_memory=101_376, multiprocessors=170),
}


class Usage(NamedTuple):
    kernel: str
    shared_memory: int
    registers: int
    spilled_bytes: int


class _AbsentGpu:
    """The part of a Triton driver that a launch uses. Triton itself refuses a kernel that needs too much memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.utils = self
        self.usage: list[Usage] = []

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", int(self.name.removeprefix("sm")), 32)

    def get_current_device(self) -> str:
        return self.name  # Triton keys its kernel caches by this.

    def get_current_stream(self, _device: object = None) -> int:
        return 0

    def get_device_properties(self, _device: object) -> dict[str, int]:
        return {"max_shared_mem": GPUS[self.name].shared_memory}

    def launcher_cls(self, *_: object) -> Any:
        return lambda *_: None

    def unload_module(self, _module: object) -> None:
        """Nothing was loaded."""

    def load_binary(self, kernel: str, cubin: bytes, shared_memory: int, _device: object) -> tuple[object, ...]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            report = subprocess.check_output([tool, "-res-usage", "-sass", file.name], text=True)
        if faulty := matmuls_with_unset_descriptors(report) or sums_of_unwritten_registers(report):
            raise RuntimeError(
                f"ptxas miscompiled the instructions at {list(map(hex, faulty))} of {kernel}; see sass.py"
            )
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
        self.usage.append(Usage(kernel, shared_memory, registers, stack))
        return object(), object(), registers, stack // 4, 1024


def _check_ttgir(*, src: Any, metadata: dict[str, Any], metadata_group: dict[str, str], **_: object) -> None:
    for name, path in metadata_group.items():
        if not name.endswith(".ttgir"):
            continue
        ttgir = Path(path).read_text()
        if unused := unused_barriers(ttgir):
            raise RuntimeError(f"{name} never uses the barriers {unused}; see barriers.py")
        if (dropped := count_dropped_values(src, metadata, ttgir)) > 0:
            raise RuntimeError(f"Triton dropped {dropped} of the values that the loops of {name} carry; see loops.py")


@contextlib.contextmanager
def compiling_for(gpu: str, package: ModuleType) -> Iterator[list[Usage]]:
    """Make `package`'s calls compile for `gpu`, a key of `GPUS`. Yields a list that gains each new kernel variant."""
    device, dispatch = (
        importlib.import_module(f"{package.__name__}._common.{name}") for name in ("device", "dispatch")
    )
    driver = _AbsentGpu(gpu)
    # The driver stays active afterwards, because Triton asks it to unload kernels when they are collected.
    triton.runtime.driver.set_active(driver)
    device.device_info.cache_clear()
    forget_prepared_calls()
    with (
        mock.patch.object(device, "DeviceInfo", lambda *_, **__: GPUS[gpu]),
        mock.patch.object(dispatch, "_interpreting", lambda: True),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.compilation.listener = _check_ttgir
        try:
            yield driver.usage
        finally:
            device.device_info.cache_clear()
