# A copy of shared/src/kernel_shared/copied/dispatch.py. Edit that file and run `nox -s sync`.
"""Decides how a call runs: which backend, and whether PyTorch must see it as an operator."""

import importlib.util
import os
import re
import zlib
from typing import Literal, TypeAlias

import torch

from .internals import has_storage, in_forward_mode, in_torch_func, in_tracer_or_dispatch_mode

Backend: TypeAlias = Literal["triton", "reference"] | None
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def _namespace(package: str) -> str:
    if re.fullmatch(r"[A-Za-z]\w*", package, re.ASCII):
        return package
    # The checksum keeps `a.b_c` and `a_b.c` apart.
    return f"vendored_{re.sub(r'[^A-Za-z0-9]', '_', package)}_{zlib.crc32(package.encode()):08x}"


def _triton_installed() -> bool:
    try:
        return importlib.util.find_spec("triton") is not None
    except ImportError:
        return False


# A second operator of the same name would silently replace the first, so each copy of a package gets its own names.
OP_NAMESPACE = _namespace(__name__.rsplit(".", 2)[0])
_TRITON_INSTALLED = _triton_installed()


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def uses_triton(backend: Backend, device: torch.device) -> bool:
    """Resolve the `backend` argument for tensors on `device`. A GPU call never falls back to the reference."""
    if backend == "reference":
        return False
    if backend is not None and backend != "triton":
        raise ValueError(f"backend must be 'triton', 'reference' or None, got {backend!r}")
    kind = device.type
    if kind != "cuda" and not (kind == "cpu" and _interpreting()):
        if backend is None and kind in ("cpu", "meta"):
            return False
        raise ValueError(
            f"backend 'triton' needs CUDA tensors, got tensors on {device}; backend='reference' runs on any device"
        )
    if not _TRITON_INSTALLED:
        raise ImportError(
            "backend 'triton' needs Triton, which is not installed; install it or pass backend='reference'"
        )
    return True


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether a call must go through its operator: something would miss a direct launch, or a tensor is not plain."""
    if torch.compiler.is_compiling() or in_tracer_or_dispatch_mode() or in_torch_func() or in_forward_mode():
        return True
    for x in tensors:  # noqa: SIM110
        # A negated view's memory holds the opposite sign. The gradients of `is_grads_batched` have no memory of their
        # own, and nor do the tensors that a finished `torch.func.vjp` saved.
        if x is not None and (type(x) not in PLAIN_TENSORS or x.is_neg() or not has_storage(x)):
            return True
    return False


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    """Whether the call must go through autograd.

    Forward mode and `torch.func` always count, because there a tensor need not show that its derivative is wanted.
    """
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return in_forward_mode() or in_torch_func()
