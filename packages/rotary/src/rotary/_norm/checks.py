"""Refusals and their messages."""

from torch import Tensor

from .._common.arguments import FLOATS, KERNEL_FLOATS, check_number, check_shape, check_tensor
from .._rotate import checks as rotate_checks


def check_norm(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    complex_mode: bool,
) -> None:
    rotate_checks.check_rotation(q, k, cos, sin, None, None, complex_mode)
    _check_weight("q_weight", q_weight, q)
    if k is not None:
        _check_weight("k_weight", k_weight, q)
    elif k_weight is not None:
        raise ValueError(f"k_weight must be None when k is None, got {type(k_weight).__name__}")
    check_number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, got {eps}")


def check_kernel_limits(q: Tensor, q_weight: Tensor, k_weight: Tensor | None, cos: Tensor, sin: Tensor) -> None:
    rotate_checks.check_kernel_limits(q, cos, sin)
    check_tensor("q_weight", q_weight, KERNEL_FLOATS)
    if k_weight is not None:
        check_tensor("k_weight", k_weight, KERNEL_FLOATS)


def _check_weight(name: str, weight: Tensor | None, q: Tensor) -> None:
    check_tensor(name, weight, FLOATS, q.device)
    if weight is not None:
        check_shape(name, weight, "D", (q.shape[-1],))
