"""The engines' packed cache, in which each page holds all its keys and then all its scales."""

import torch
from torch import Tensor

from . import checks


def split(cache: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_packed_cache(cache)
    _, page_size, _, slot_bytes = cache.shape
    head_size = slot_bytes - 4
    pages = cache.flatten(1)
    keys, scales = pages[:, : page_size * head_size], pages[:, page_size * head_size :]
    return keys.view(torch.float8_e4m3fn).unflatten(1, (page_size, head_size)), scales.view(torch.float32)


def keys_and_scales(k_cache: Tensor, k_s_cache: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without scales of its own, `k_cache` is a packed cache."""
    return split(k_cache) if k_s_cache is None else (k_cache, k_s_cache)
