# A copy of shared/src/kernel_shared/copied/attention/heads.py. Edit that file and run `nox -s sync`.
"""What both attention functions require of q, k and v."""

import torch
from torch import Tensor

from ..arguments import FLOATS, KERNEL_FLOATS, check_number, check_shape, check_tensor
from ..internals import in_any_autocast

LARGEST_HEAD_SIZE = 256


def autocast(*tensors: Tensor) -> list[Tensor]:
    """Cast as autocast does for `scaled_dot_product_attention`. Whatever the checks will refuse passes through."""
    if not in_any_autocast():
        return list(tensors)
    kind = tensors[0].device.type if isinstance(tensors[0], Tensor) else "meta"
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in KERNEL_FLOATS else x for x in tensors]


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def check_heads(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> None:
    check_tensor("q", q, FLOATS)
    check_tensor("k", k, (q.dtype,), q.device)
    check_tensor("v", v, (q.dtype,), q.device)
    check_shape("q", q, "B, Tq, HQ, K", (None, None, None, None))
    batch, _, q_heads, key_size = q.shape
    check_shape("k", k, "B, Tk, H, K", (batch, None, None, key_size))
    _, keys, k_heads, _ = k.shape
    check_shape("v", v, "B, Tk, H, V", (batch, keys, k_heads, None))
    if (q_heads % k_heads if k_heads else q_heads) != 0:
        raise ValueError(f"q's heads must be a multiple of k's {k_heads} heads, got {q_heads}")
    for name, size in (("q", key_size), ("v", v.shape[3])):
        if not 1 <= size <= LARGEST_HEAD_SIZE:
            raise ValueError(f"{name}'s head size must be from 1 to {LARGEST_HEAD_SIZE}, got {size}")
    if scale is not None:
        check_number("scale", scale)


def resolve_scale(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale
