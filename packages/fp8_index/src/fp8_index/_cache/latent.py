"""The layouts of the attention's cache. A row holds a token's latent and then its rotary features."""

from torch import Tensor

# The engines' FP8 row: e4m3 values, a float32 scale for each group of them, and bfloat16 rotary features.
FP8_LATENT_SIZE = 512
FP8_GROUP_SIZE = 128
FP8_ROPE_SIZE = 64
FP8_ROW_BYTES = FP8_LATENT_SIZE + 4 * (FP8_LATENT_SIZE // FP8_GROUP_SIZE) + 2 * FP8_ROPE_SIZE


def as_pages(cache: Tensor) -> Tensor:
    """Views `[N, W]`, `[pages, P, W]` or `[pages, P, 1, W]` as `[pages, P, W]`."""
    return cache[:, None] if cache.ndim == 2 else cache[:, :, 0] if cache.ndim == 4 else cache
