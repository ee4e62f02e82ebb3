"""The shapes of the attention's cache."""

from torch import Tensor


def as_pages(cache: Tensor) -> Tensor:
    """Views `[N, W]`, `[pages, P, W]` or `[pages, P, 1, W]` as `[pages, P, W]`."""
    return cache[:, None] if cache.ndim == 2 else cache.flatten(2)
