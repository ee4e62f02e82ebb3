"""Refusals and their messages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.arguments import FLOATS, KERNEL_FLOATS, check_number, check_shape, check_tensor
from .._common.overlap import repeats_elements
from .broadcasting import bias_shape, mask_shape

MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS)


def device_of(input: Tensor) -> torch.device:
    check_tensor("input", input)
    return input.device


def check_arguments(
    input: Tensor,
    mask: Tensor | None,
    bias: Tensor | Sequence[Tensor] | None,
    scale: float,
    out: Tensor | None,
    *,
    for_kernel: bool,
) -> None:
    floats = KERNEL_FLOATS if for_kernel else FLOATS
    check_tensor("input", input, floats)
    if input.ndim == 0:
        raise ValueError("input must have shape [..., K], got []")
    check_number("scale", scale)
    if out is not None:
        check_tensor("out", out, (input.dtype,), input.device)
        check_shape("out", out, "..., K", tuple(input.shape))
        if repeats_elements(out):
            raise ValueError(f"out must not be an expanded tensor, got strides {list(out.stride())}")
    for name, each in _named_biases(bias):
        _check_bias(name, each, input, floats)
    if mask is not None:
        _check_mask(mask, input)


def _named_biases(bias: Tensor | Sequence[Tensor] | None) -> list[tuple[str, Tensor]]:
    if bias is None:
        return []
    if isinstance(bias, Tensor):
        return [("bias", bias)]
    if not isinstance(bias, Sequence):
        raise TypeError(f"bias must be a tensor or a sequence of tensors, got {type(bias).__name__}")
    if len(bias) > 2:
        raise ValueError(f"bias must hold at most two tensors, got {len(bias)}")
    return [(f"bias[{index}]", each) for index, each in enumerate(bias)]


def _check_bias(name: str, bias: Tensor, input: Tensor, floats: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, bias, floats, input.device)
    if not _broadcasts(bias_shape(bias.shape, input.ndim), input):
        raise ValueError(f"{name} must broadcast to input's shape {list(input.shape)}, got {list(bias.shape)}")


def _check_mask(mask: Tensor, input: Tensor) -> None:
    check_tensor("mask", mask, MASK_DTYPES, input.device)
    if not _broadcasts(mask_shape(mask.shape, input.ndim), input):
        raise ValueError(
            f"mask must match or be 1 on the leading axes and the last axis of input's shape {list(input.shape)}, "
            f"got {list(mask.shape)}"
        )


def _broadcasts(shape: tuple[int, ...], input: Tensor) -> bool:
    fits = len(shape) == input.ndim
    for size, wanted in zip(shape, input.shape, strict=False):
        fits = fits and (size == 1 or size == wanted)
    return fits
