# A copy of shared/src/kernel_shared/copied/interpreter.py. Edit that file and run `nox -s sync`.
"""Refuses what Triton's interpreter gets wrong. TRITON_INTERPRET=1 sends CUDA tensors to the interpreter too."""

import functools
from importlib import import_module

import torch

_WRONG_DTYPES = {
    torch.bfloat16: "multiplies and rounds bfloat16 wrongly (float16 and float32 are right)",
    torch.float8_e4m3fn: "converts FP8 wrongly",
}


def check_interpreter(name: str, *dtypes: torch.dtype | None, has_loops: bool = True) -> None:
    """Call this in a launcher, because it imports Triton.

    `name` is the public function's. `dtypes` are those that the kernels multiply in or round to. A tensor that they
    only read and widen does not count. `has_loops` is whether they have a loop whose bounds are not constants.
    """
    if is_stock_interpreter() and (fault := _find_fault(dtypes, has_loops)):
        raise NotImplementedError(
            f"{name} cannot run this call under Triton's interpreter, which {fault}; "
            "unset TRITON_INTERPRET or pass backend='reference'"
        )


def is_stock_interpreter() -> bool:
    """Whether kernels are interpreted, and without the corrections that their own tests install."""
    return is_interpreted() and not hasattr(import_module("triton.runtime.interpreter"), "computes_like_a_gpu")


@functools.cache
def is_interpreted() -> bool:
    """The answer lasts, since Triton decides when a kernel is imported."""
    from triton import knobs

    return knobs.runtime.interpret


def _find_fault(dtypes: tuple[torch.dtype | None, ...], has_loops: bool) -> str | None:
    import numpy
    import triton

    for dtype in dtypes:
        if dtype in _WRONG_DTYPES:
            return _WRONG_DTYPES[dtype]
    if has_loops and triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        return "fails on loops in Triton 3.6 with NumPy 2.4 or later (a newer Triton or an older NumPy works)"
    return None
