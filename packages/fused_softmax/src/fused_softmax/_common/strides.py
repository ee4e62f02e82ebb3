# A copy of shared/src/kernel_shared/copied/strides.py. Edit that file and run `nox -s sync`.
"""What a tensor's strides mean for a kernel that reads it in tiles, with the features last."""

from torch import Tensor

from .recorder import ALIGNMENT


def used_strides(tensor: Tensor) -> list[int]:
    """An outer axis of size 1 has any stride, which must not spoil the alignment or select another variant."""
    *outer, features = tensor.stride()
    return [*(stride * (size > 1) for size, stride in zip(tensor.shape, outer, strict=False)), features]


def suits_tma(tensor: Tensor) -> bool:
    """Whether each token's features are adjacent and start on an aligned address, and no axis is broadcast."""
    *outer, features = tensor.stride()
    return (
        features == 1
        and tensor.data_ptr() % ALIGNMENT == 0
        and all(
            size == 1 or (stride > 0 and stride * tensor.itemsize % ALIGNMENT == 0)
            for size, stride in zip(tensor.shape, outer, strict=False)
        )
    )
