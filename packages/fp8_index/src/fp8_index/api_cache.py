"""The public functions that quantise queries and keys, and keep the caches."""

import torch
from torch import Tensor

from . import reference
from ._cache import checks, ops, packed
from ._common.arguments import KERNEL_FLOATS, check_tensor
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call


def quantize(x: Tensor, *, ue8m0: bool = False, backend: Backend = None) -> tuple[Tensor, Tensor]:
    """Quantise each row along the last axis to FP8.

        scale = max(amax(row), 1e-4) / 448        values = row / scale, rounded to nearest even

    Args:
        x: `[..., D]` in float16, bfloat16 or float32, with any strides. D is 1 to 16384. A row that holds NaN or an
            infinity gets that as its scale.
        ue8m0: Whether to round each scale up to a power of two.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        The values, `float8_e4m3fn` `[..., D]`, and the scales, float32 `[...]`. Neither carries a gradient.
    """
    tensors, options = (x,), ops.Options(ue8m0, backend)
    key, call = find_call(quantize, tensors, options)
    if call is None:
        checks.check_quantize(x, ue8m0)
        if not uses_triton(backend, x.device):
            return reference.quantize(x, ue8m0=ue8m0)
        checks.check_kernel_limits(x=x)
        call = ops.QUANTIZE.prepare(key, tensors, options)
    return call(x)


def write_cache(
    k: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    ue8m0: bool = False,
    backend: Backend = None,
) -> None:
    """Quantise keys as `quantize` does, and store them in the paged cache, in one launch.

    Args:
        k: `[T, D]` in float16, bfloat16 or float32. Every tensor may have any strides.
        k_cache: `[pages, P, D]` in `float8_e4m3fn`.
        k_s_cache: `[pages, P]` in float32, or `None` if `k_cache` is a whole packed cache. Use that form under
            `torch.compile`, which copies or refuses a cache that is written through `split_packed_cache`'s views.
        slot_mapping: `[T]` in int32 or int64: `page * P + place` for each key. A slot that is negative or beyond the
            pool is skipped. A slot that is named twice ends up with any mix of its keys.
        ue8m0: Whether to round each scale up to a power of two.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.
    """
    tensors, options = (k, k_cache, k_s_cache, slot_mapping), ops.Options(ue8m0, backend)
    key, call = find_call(write_cache, tensors, options)
    if call is None:
        checks.check_write_cache(k, *packed.keys_and_scales(k_cache, k_s_cache), slot_mapping, ue8m0)
        if not uses_triton(backend, k.device):
            reference.write_cache(*tensors, ue8m0=ue8m0)
            return
        checks.check_kernel_limits(k=k)
        checks.check_not_functionalized("write_cache")
        call = ops.WRITE_CACHE.prepare(key, tensors, options)
    call(*tensors)


def write_latent_cache(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slot_mapping: Tensor, *, backend: Backend = None
) -> None:
    """Store tokens in the cache that `sparse_attention` reads, in one launch.

    Args:
        latent: `[T, C]`, already normalised. It and `k_rope` are float16, bfloat16 or float32, with at most 16384
            features. Every tensor may have any strides.
        k_rope: `[T, R]`, already rotated. R may be 0.
        cache: `[N, W]`, `[pages, P, W]` or `[pages, P, 1, W]`. In one of those float types, W is C + R. In uint8 it is
            the engines' FP8 cache, with C = 512, R = 64 and W = 656: the latent as `quantize` gives each 128 of its
            features, the four float32 scales, and then `k_rope` in bfloat16.
        slot_mapping: `[T]` in int32 or int64: each token's row of the cache. A slot that is negative or beyond the
            pool is skipped. A slot that is named twice ends up with any mix of its tokens.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.
    """
    tensors, options = (latent, k_rope, cache, slot_mapping), ops.LatentOptions(backend)
    key, call = find_call(write_latent_cache, tensors, options)
    if call is None:
        checks.check_write_latent_cache(*tensors)
        if not uses_triton(backend, latent.device):
            reference.write_latent_cache(*tensors)
            return
        checks.check_kernel_limits(latent=latent, k_rope=k_rope)
        check_tensor("cache", cache, (*KERNEL_FLOATS, torch.uint8))
        checks.check_not_functionalized("write_latent_cache")
        call = ops.WRITE_LATENT_CACHE.prepare(key, tensors, options)
    call(*tensors)


def split_packed_cache(cache: Tensor) -> tuple[Tensor, Tensor]:
    """View the packed cache of vLLM, SGLang and DeepGEMM as `k_cache` and `k_s_cache`. Nothing is copied.

    Args:
        cache: `[pages, P, 1, D + 4]` in uint8. Despite that shape, each page holds all its keys and then all its
            float32 scales, so a page must be contiguous and start at a multiple of 4 bytes. Pages may have gaps.

    Returns:
        The keys, `float8_e4m3fn` `[pages, P, D]`, and the scales, float32 `[pages, P]`.
    """
    return packed.split(cache)
