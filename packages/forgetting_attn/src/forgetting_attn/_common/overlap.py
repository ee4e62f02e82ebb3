# A copy of shared/src/kernel_shared/copied/overlap.py. Edit that file and run `nox -s sync`.
"""Tells when a kernel may write straight into a tensor that the caller supplied."""

import math
from collections.abc import Sequence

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
    if gap >= _span(a, axes_a) or -gap >= _span(b, axes_b):
        return False
    # Modulo a stride, the axes that step by a multiple of it vanish. What remains may be two separate ranges.
    for _, period in axes_a:
        span_a = _span(a, [axis for axis in axes_a if axis[1] % period])
        span_b = _span(b, [axis for axis in axes_b if axis[1] % period])
        if span_a <= gap % period <= period - span_b:
            return False
    return True


class Placement:
    """Remembers where a call's `written` tensors lay among the others, to judge later calls by their addresses."""

    def __init__(self, tensors: Sequence[torch.Tensor | None], written: Sequence[int]) -> None:
        present = {index: x for index, x in enumerate(tensors) if x is not None and x.numel() > 0}
        spans = {index: _span(x, _byte_axes(x)) for index, x in present.items()}
        self._rules: list[tuple[int, int, int, float, float]] = []
        for i, j in {(min(i, j), max(i, j)) for i in written if i in present for j in present if j != i}:
            gap = present[j].data_ptr() - present[i].data_ptr()
            # A launch that was in place may leave elements as they are, so it suits only calls that are in place too.
            below, above = (-math.inf, math.inf) if gap == 0 else (-spans[j], spans[i])
            self._rules.append((i, j, gap, below, above))

    def holds_for(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        """Whether each written tensor and each other one either lie as they did before, or are wholly apart."""
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        for i, j, known_gap, below, above in self._rules:
            gap = addresses[j] - addresses[i]
            if gap != known_gap and below < gap < above:
                return False
        return True


def _byte_axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride * tensor.itemsize) for size, stride in axes if size > 1 and stride > 0]


def _span(tensor: torch.Tensor, axes: list[tuple[int, int]]) -> int:
    return tensor.itemsize + sum((size - 1) * stride for size, stride in axes)
