"""How a mask or a bias of lower rank lines up with the input."""

from collections.abc import Sequence

from torch import Tensor


def bias_shape(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """A bias names the trailing axes, as is usual."""
    return *(1,) * (rank - len(shape)), *shape


def mask_shape(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """A mask names the leading axes and the last one."""
    return (*shape[:-1], *(1,) * (rank - len(shape)), shape[-1]) if len(shape) > 0 else ()


def bias_view(bias: Tensor, rank: int) -> Tensor:
    return bias if bias.ndim == rank else bias.view(bias_shape(bias.shape, rank))


def mask_view(mask: Tensor, rank: int) -> Tensor:
    return mask if mask.ndim == rank else mask.view(mask_shape(mask.shape, rank))
