"""The public functions."""

from typing import overload

from torch import Tensor

from . import _checks, _ops, reference
from ._dispatch import Backend, uses_triton


@overload
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rotary_pos_emb(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, None]: ...
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotate the first R features of every query and key head, and copy the rest.

    Args:
        q: `[..., T, HQ, D]` in fp16, bf16 or fp32, with any strides.
        k: `[..., T, H, D]` in q's dtype, or `None`. H may be 0.
        cos, sin: A row for each token: `[T, R]`, `[T, 1, R]`, `[B or 1, T, R]` or `[B or 1, T, 1, R]`, where B is
            q's axis before T. In q's dtype they give eager PyTorch's result bit for bit. In another dtype the
            arithmetic is float32, rounded once.
        q_embed, k_embed: Where to write the results. `q_embed=q` works in place.
        complex_mode: False computes `x * cos + rotate_half(x) * sin`, pairing feature i with i + R/2. True pairs
            features 2i and 2i + 1, and takes tables of width R/2.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        The rotated q, and the rotated k or `None`. Gradients flow to q and k. Tables that require a gradient need
        `backend="reference"`.
    """
    _checks.check_rotation(q, k, cos, sin, q_embed, k_embed, complex_mode)
    if not uses_triton(backend, q.device):
        return reference.apply_rotary_pos_emb(q, k, cos, sin, q_embed, k_embed, complex_mode)
    _checks.check_kernel_limits(q, cos, sin)
    return _ops.rotate(q, k, _checks.as_batched(cos, q), _checks.as_batched(sin, q), q_embed, k_embed, complex_mode)
