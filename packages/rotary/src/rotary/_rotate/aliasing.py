"""Tells when the kernel may write straight into the caller's outputs."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._common.overlap import is_same_view, may_overlap


def can_write_directly(tensors: Sequence[Tensor | None]) -> bool:
    """Programs run in any order, so an output may share memory only with the very elements that it replaces.

    `tensors` is (q_out, k_out, q, k, *tables), with `None` for those that are absent.
    """
    return not any(
        may_overlap(output, other) and not (j == i + 2 and is_same_view(output, other))
        for i, j, output, other in _meetings(tensors)
    )


class Placement:
    """Remembers tensors that passed `can_write_directly`, to judge others of the same layouts by their addresses."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._rules: list[tuple[int, int, int, float, float]] = []
        for i, j, output, other in _meetings(tensors):
            gap = other.data_ptr() - output.data_ptr()
            # A launch that was in place skips the unrotated features, so it suits only calls that are in place too.
            below, above = (-math.inf, math.inf) if gap == 0 else (-_span(other), _span(output))
            self._rules.append((i, j, gap, below, above))

    def is_safe(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether each output and each other tensor either lie as they did before, or are wholly apart."""
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        for i, j, known_gap, below, above in self._rules:
            gap = addresses[j] - addresses[i]
            if gap != known_gap and below < gap < above:
                return False
        return True


def _meetings(tensors: Sequence[Tensor | None]) -> list[tuple[int, int, Tensor, Tensor]]:
    present = [(index, x) for index, x in enumerate(tensors) if x is not None and x.numel() > 0]
    return [(i, j, output, other) for i, output in present if i < 2 for j, other in present if j > i]


def _span(x: Tensor) -> int:
    return x.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)))
