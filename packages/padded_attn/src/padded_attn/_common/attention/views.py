# A copy of shared/src/kernel_shared/copied/attention/views.py. Edit that file and run `nox -s sync`.
"""Describes `[B, T, H, D]` tensors to the attention kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# Half of an H100's L2 cache, which is what one of its two partitions holds.
_WAVE_BYTES = 24 << 20


class Spec(NamedTuple):
    """What an attention kernel is compiled for."""

    block_queries: int
    block_keys: int
    key_size: int
    key_width: int
    """`key_size`, padded to a size that `tl.dot` takes."""
    value_size: int
    value_width: int
    alignment: int
    """Divides every batch, token and head stride."""
    precision: str


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded_width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def make_spec(block_queries: int, block_keys: int, k: Tensor, v: Tensor, *others: Tensor) -> Spec:
    alignment = math.gcd(8, *[stride for tensor in (k, v, *others) for stride in _strides(tensor)[:3]])
    tf32 = k.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    key_size, value_size = k.shape[3], v.shape[3]
    sizes = (key_size, padded_width(key_size), value_size, padded_width(value_size))
    return Spec(block_queries, block_keys, *sizes, alignment, "tf32" if tf32 else "ieee")


def view(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor, _strides(tensor)


def suits_tma(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % 16 == 0
        and all(
            size == 1 or (stride > 0 and stride * tensor.itemsize % 16 == 0)
            for size, stride in zip(tensor.shape, outer, strict=False)
        )
    )


def tma_layout(tensor: Tensor) -> tuple[list[int], list[int]]:
    """Shape and strides as `[B, H, T, D]`, since Triton drops only a block's leading unit axes for free."""
    batch, tokens, heads, size = tensor.shape
    stride_batch, stride_token, stride_head, _ = (stride or 16 for stride in _strides(tensor))
    return [batch, heads, tokens, size], [stride_batch, stride_head, stride_token, 1]


def descriptors(wanted: bool, rows: int, *tensors: Tensor) -> list[TensorDescriptor | None]:
    """A TMA descriptor for tiles of each tensor, or `None` for each if they are not `wanted` or one does not suit."""
    if not wanted or not all(map(suits_tma, tensors)):
        return [None] * len(tensors)
    return [TensorDescriptor(x, *tma_layout(x), [1, 1, rows, padded_width(x.shape[3])]) for x in tensors]


def heads_per_wave(k: Tensor, v: Tensor) -> int:
    """How many heads of these two tensors fit in the L2 cache together."""
    head_bytes = k.shape[1] * (k.shape[3] + v.shape[3]) * k.itemsize
    return max(1, min(_WAVE_BYTES // head_bytes, k.shape[0] * k.shape[2]))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    # The stride of an axis of size 1 is arbitrary, and must not spoil the alignment or select another variant.
    batch, tokens, heads, _ = tensor.shape
    stride_batch, stride_token, stride_head, stride_feature = tensor.stride()
    return (stride_batch * (batch > 1), stride_token * (tokens > 1), stride_head * (heads > 1), stride_feature)
