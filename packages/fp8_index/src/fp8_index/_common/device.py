# A copy of shared/src/kernel_shared/copied/device.py. Edit that file and run `nox -s sync`.
"""What a device can do. Nothing here touches a GPU until it is asked about one."""

import contextlib
import functools
from typing import Any, Literal, NamedTuple

import torch


class DeviceInfo(NamedTuple):
    vendor: Literal["nvidia", "amd", "cpu"]
    capability: tuple[int, int]
    shared_memory: int
    """The most bytes that one program may use."""
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.vendor == "nvidia" and self.capability[0] == 9

    @property
    def has_bf16(self) -> bool:
        return self.vendor != "nvidia" or self.capability >= (8, 0)

    @property
    def has_tanh(self) -> bool:
        return self.vendor == "nvidia" and self.capability >= (7, 5)

    @property
    def has_fp8(self) -> bool:
        """Whether Triton has the type `float8_e4m3fn` here."""
        return self.capability >= {"nvidia": (8, 9), "amd": (9, 4), "cpu": (0, 0)}[self.vendor]


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    """Describe a tensor's device. The CPU stands for Triton's interpreter."""
    if device.type != "cuda":
        return DeviceInfo("cpu", (0, 0), shared_memory=0, multiprocessors=1)
    gpu = torch.cuda.get_device_properties(device)
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", 0) or gpu.shared_memory_per_block
    vendor: Literal["nvidia", "amd"] = "amd" if torch.version.hip else "nvidia"
    return DeviceInfo(vendor, (gpu.major, gpu.minor), shared_memory, gpu.multi_processor_count)


_ALREADY_CURRENT = contextlib.nullcontext()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current, since Triton launches on the current device wherever the tensors are."""
    if device.type != "cuda":
        return _ALREADY_CURRENT
    if device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    # A new thread has a current device but no context until it does this, and a TMA descriptor cannot be made without.
    torch.cuda.set_device(device.index)
    return _ALREADY_CURRENT
