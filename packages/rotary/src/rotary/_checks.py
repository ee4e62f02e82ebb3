"""Refusals and their messages."""

import torch
from torch import Tensor

from ._arguments import FLOATS, KERNEL_FLOATS, check_flag, check_shape, check_tensor
from ._overlap import repeats_elements


def check_rotation(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    complex_mode: bool,
) -> None:
    check_tensor("q", q, FLOATS)
    if q.ndim < 3:
        raise ValueError(f"q must have shape [..., T, HQ, D], got {list(q.shape)}")
    if k is not None:
        check_tensor("k", k, (q.dtype,), q.device)
        check_shape("k", k, "..., T, H, D", (*q.shape[:-2], None, q.shape[-1]))
    check_flag("complex_mode", complex_mode)
    _check_tables(cos, sin, q, complex_mode)
    if q_embed is not None:
        _check_output("q_embed", q_embed, q)
    if k_embed is not None:
        if k is None:
            raise ValueError("k_embed must be None when k is None, got a tensor")
        if k_embed is q_embed:
            raise ValueError("q_embed and k_embed must be different tensors, got the same one twice")
        _check_output("k_embed", k_embed, k)


def check_kernel_limits(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensor("q", q, KERNEL_FLOATS)
    check_tensor("cos", cos, KERNEL_FLOATS)
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise ValueError(
            "cos and sin must not require a gradient, since the kernel computes none for them; "
            "detach them or pass backend='reference'"
        )


def as_batched(table: Tensor, q: Tensor) -> Tensor:
    """A table in any accepted form, viewed as `[B or 1, T, R]`."""
    tokens = q.shape[-3]
    batch = q.shape[-4] if q.ndim > 3 else 1
    shape = table.shape
    if table.ndim == 2 and shape[0] == tokens:
        return table.unsqueeze(0)
    if table.ndim in (3, 4) and shape[1] == tokens and (shape[0] == 1 or shape[0] == batch):
        if table.ndim == 3:
            return table
        if shape[2] == 1:
            return table.squeeze(2)
    if table.ndim == 3 and shape[0] == tokens and shape[1] == 1:
        return table.transpose(0, 1)
    raise ValueError(
        "cos and sin must have shape [T, R], [T, 1, R], [B or 1, T, R] or [B or 1, T, 1, R], "
        f"with B = {batch} and T = {tokens} from q's shape {list(q.shape)}, got {list(shape)}"
    )


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor, complex_mode: bool) -> None:
    check_tensor("cos", cos, FLOATS, q.device)
    check_tensor("sin", sin, (cos.dtype,), q.device)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape {list(cos.shape)}, got {list(sin.shape)}")
    if cos.ndim < 2:
        raise ValueError(f"cos and sin must have a row for each token, such as [T, R], got {list(cos.shape)}")
    width, head_size = cos.shape[-1], q.shape[-1]
    if complex_mode and 2 * width > head_size:
        raise ValueError(f"with complex_mode, cos and sin must be at most D/2 = {head_size // 2} wide, got {width}")
    if not complex_mode and (width > head_size or width % 2):
        raise ValueError(f"cos and sin must have an even width of at most D = {head_size}, got {width}")


def _check_output(name: str, output: Tensor, source: Tensor) -> None:
    check_tensor(name, output, (source.dtype,), source.device)
    check_shape(name, output, "..., T, H, D", tuple(source.shape))
    if repeats_elements(output):
        raise ValueError(f"{name} must not be an expanded tensor, got strides {list(output.stride())}")
