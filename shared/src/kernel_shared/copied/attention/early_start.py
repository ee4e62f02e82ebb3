"""Lets a kernel start while the one before it is still running, which hides the latency of its launch.

This is CUDA's programmatic dependent launch. Pass `launch_pdl=starts_early(device)` only to a kernel that calls
`await_earlier_kernels` before it touches global memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..device import DeviceInfo
from ..interpreter import is_interpreted


def starts_early(device: DeviceInfo) -> bool:
    return device.is_hopper and not is_interpreted()


@triton.jit
def await_earlier_kernels(STARTS_EARLY: tl.constexpr) -> None:
    """The next kernel may then start too, and wait in its turn."""
    if STARTS_EARLY:
        gdc_wait()
        gdc_launch_dependents()
