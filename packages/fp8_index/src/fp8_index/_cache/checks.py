"""Refusals of the quantisers, and their messages."""

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, KERNEL_FLOATS, check_flag, check_int, check_shape, check_tensor
from .._common.internals import in_functionalize
from .._common.overlap import repeats_elements
from .._sparse.cache_format import LATENT_SIZE, ROTARY_SIZE, ROW_BYTES

# A row is quantised in registers.
_LONGEST_ROW = 16384


def check_quantize(x: Tensor, ue8m0: bool) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., D] with D at least 1, got {list(x.shape)}")
    check_flag("ue8m0", ue8m0)


def check_write_cache(k: Tensor, k_cache: Tensor, k_s_cache: Tensor, slot_mapping: Tensor, ue8m0: bool) -> None:
    check_tensor("k", k, FLOATS)
    check_shape("k", k, "T, D", (None, None))
    tokens, head_size = k.shape
    check_int("the head size of k", head_size, 1)
    check_tensor("k_cache", k_cache, (torch.float8_e4m3fn,), k.device)
    check_shape("k_cache", k_cache, "pages, P, D", (None, None, head_size))
    check_writable("k_cache", k_cache)
    check_tensor("k_s_cache", k_s_cache, (torch.float32,), k.device)
    check_shape("k_s_cache", k_s_cache, "pages, P", (k_cache.shape[0], k_cache.shape[1]))
    check_writable("k_s_cache", k_s_cache)
    check_tensor("slot_mapping", slot_mapping, INDICES, k.device)
    check_shape("slot_mapping", slot_mapping, "T", (tokens,))
    check_flag("ue8m0", ue8m0)


def check_write_latent_cache(latent: Tensor, k_rope: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    check_tensor("latent", latent, FLOATS)
    check_shape("latent", latent, "T, C", (None, None))
    tokens, latent_size = latent.shape
    check_int("the last axis of latent", latent_size, 1)
    check_tensor("k_rope", k_rope, FLOATS, latent.device)
    check_shape("k_rope", k_rope, "T, R", (tokens, None))
    check_tensor("cache", cache, (*FLOATS, torch.uint8), latent.device)
    width = latent_size + k_rope.shape[1]
    if cache.dtype == torch.uint8:
        if (latent_size, k_rope.shape[1]) != (LATENT_SIZE, ROTARY_SIZE):
            raise ValueError(
                f"latent and k_rope must have {LATENT_SIZE} and {ROTARY_SIZE} features for a uint8 cache, "
                f"got {latent_size} and {k_rope.shape[1]}"
            )
        width = ROW_BYTES
    if not 2 <= cache.ndim <= 4 or cache.shape[-1] != width or (cache.ndim == 4 and cache.shape[2] != 1):
        raise ValueError(
            f"cache must have shape [N, W], [pages, P, W] or [pages, P, 1, W] with W = {width}, got {list(cache.shape)}"
        )
    check_writable("cache", cache)
    check_tensor("slot_mapping", slot_mapping, INDICES, latent.device)
    check_shape("slot_mapping", slot_mapping, "T", (tokens,))


def check_kernel_limits(**floats: Tensor) -> None:
    for name, x in floats.items():
        check_tensor(name, x, KERNEL_FLOATS)
        if x.shape[-1] > _LONGEST_ROW:
            raise ValueError(f"{name} must have a last axis of at most {_LONGEST_ROW}, got {x.shape[-1]}")


def check_not_functionalized(function: str) -> None:
    """Unlike the compiler, this transform cannot rewrite a custom operator that writes to an argument."""
    if in_functionalize():
        raise NotImplementedError(
            f"the kernels of {function} do not support torch.func.functionalize; pass backend='reference'"
        )


def check_packed_cache(cache: Tensor) -> None:
    check_tensor("cache", cache, (torch.uint8,))
    check_shape("cache", cache, "pages, P, 1, D + 4", (None, None, 1, None))
    slot_bytes = cache.shape[3]
    if slot_bytes <= 4 or slot_bytes % 4:
        raise ValueError(f"cache must have a last axis of D + 4, with D a positive multiple of 4, got {slot_bytes}")
    # The compiler cannot trace a storage offset, and refuses a misaligned one itself.
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()
    if not cache[:1].is_contiguous() or cache.stride(0) % 4 or offset % 4:
        raise ValueError(
            "cache must have contiguous pages that start at multiples of 4 bytes, "
            f"got strides {list(cache.stride())} and offset {offset}"
        )


def check_writable(name: str, tensor: Tensor) -> None:
    if repeats_elements(tensor):
        raise ValueError(f"{name} must not be expanded, since it is written; got strides {list(tensor.stride())}")
