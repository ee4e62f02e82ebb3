"""Views of the arguments, and the strides that the kernels are given."""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from .._common.recorder import Recorder


class HeadStrides(NamedTuple):
    batch: int
    token: int
    head: int
    feature: int


class TableStrides(NamedTuple):
    batch: int
    token: int
    feature: int


class PositionStrides(NamedTuple):
    batch: int
    token: int


def swap_heads(head_axis: int, *states: Tensor | None) -> tuple[Any, ...]:
    """Views with the heads moved from `head_axis` to -2, or back."""
    return states if head_axis == -2 else tuple([x if x is None else x.transpose(head_axis, -2) for x in states])


def head_strides(x: Tensor) -> HeadStrides:
    return HeadStrides(*x.stride()) if x.ndim == 4 else HeadStrides(0, *x.stride())


def broadcast_strides(x: Tensor) -> tuple[int, ...]:
    return (0, *x.stride()[1:]) if x.shape[0] == 1 else x.stride()


def alignment(*strides: tuple[int, ...]) -> int:
    """The largest power of two, up to 16, that divides the offset of every row."""
    return math.gcd(16, *[stride for each in strides for stride in each[:-1]])


def batch_axes_merge(x: Tensor) -> bool:
    """Whether `[..., T, heads, D]` can be viewed with one axis before T."""
    axes = [(size, stride) for size, stride in zip(x.shape[:-3], x.stride(), strict=False) if size != 1]
    return x.numel() == 0 or all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(axes))


def merged(recorder: Recorder, x: Tensor) -> Tensor:
    """`[..., T, heads, D]` with at most one axis before T. It is a copy unless `batch_axes_merge`."""
    if x.ndim <= 4:
        return x
    return (x if batch_axes_merge(x) else recorder.contiguous(x)).flatten(0, -4)


def merged_table(recorder: Recorder, table: Tensor, x: Tensor) -> Tensor:
    """`[B or 1, T, width]`, repeated to suit `merged(recorder, x)`."""
    if x.ndim <= 4 or table.shape[0] == 1:
        return table
    return recorder.contiguous(table.expand(*x.shape[:-2], -1)).flatten(0, -3)
