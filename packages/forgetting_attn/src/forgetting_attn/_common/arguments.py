# A copy of shared/src/kernel_shared/copied/arguments.py. Edit that file and run `nox -s sync`.
"""Checks of single arguments. Each message names the argument, what was expected and what came."""

from collections.abc import Collection

import torch

KERNEL_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str, value: object, dtypes: Collection[torch.dtype] | None = None, device: torch.device | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join([str(dtype) for dtype in dtypes])}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")


def check_shape(name: str, tensor: torch.Tensor, axes: str, expected: tuple[int | None, ...]) -> None:
    """`axes` names the axes, as in "B, T, H". `None` in `expected` accepts any size."""
    shape = tensor.shape
    fits = len(shape) == len(expected)
    for size, wanted in zip(shape, expected, strict=False):
        fits = fits and (wanted is None or size == wanted)
    if not fits:
        sizes = ", ".join(["*" if size is None else str(size) for size in expected])
        raise ValueError(f"{name} must have shape [{axes}] = [{sizes}], got {list(shape)}")


def check_int(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
