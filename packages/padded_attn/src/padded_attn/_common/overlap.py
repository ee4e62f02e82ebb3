# A copy of shared/src/kernel_shared/copied/overlap.py. Edit that file and run `nox -s sync`.
"""Tells when a kernel may write straight into a tensor that the caller supplied."""

import torch


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is expanded, so that several of its elements are one in memory."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any([size > 1 and stride == 0 for size, stride in axes])  # noqa: C419


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.stride() == b.stride())


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """False only if `a` and `b` provably share no byte, which includes interleaved slices of a fused projection."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    axes_a, axes_b = _byte_axes(a), _byte_axes(b)
    gap = b.data_ptr() - a.data_ptr()
    if gap >= _reach(a, axes_a) or -gap >= _reach(b, axes_b):
        return False
    # Modulo a stride, the axes that step by a multiple of it vanish. What remains may be two separate ranges.
    for _, period in axes_a:
        reach_a = _reach(a, [axis for axis in axes_a if axis[1] % period])
        reach_b = _reach(b, [axis for axis in axes_b if axis[1] % period])
        if reach_a <= gap % period <= period - reach_b:
            return False
    return True


def _byte_axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride * tensor.itemsize) for size, stride in axes if size > 1 and stride > 0]


def _reach(tensor: torch.Tensor, axes: list[tuple[int, int]]) -> int:
    return tensor.itemsize + sum((size - 1) * stride for size, stride in axes)
