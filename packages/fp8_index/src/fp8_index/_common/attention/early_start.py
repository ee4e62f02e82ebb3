# A copy of shared/src/kernel_shared/copied/attention/early_start.py. Edit that file and run `nox -s sync`.
"""Lets a kernel start while the one before it is still running, which hides about 2 us of each launch on an H100.

This is CUDA's programmatic dependent launch.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ..interpreter import is_interpreted
from ..recorder import Recorder

_COMPILED = tl.constexpr(not is_interpreted())


def launch_early(recorder: Recorder, kernel: Any, grid: int | tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`recorder.launch`, for a kernel that calls `await_earlier_kernels` before it touches global memory or returns."""
    if recorder.device.is_hopper and _COMPILED:
        options["launch_pdl"] = True
    recorder.launch(kernel, grid, *arguments, **options)


@triton.jit
def await_earlier_kernels() -> None:
    """The next kernel may then start too, and wait in its turn."""
    if _COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
