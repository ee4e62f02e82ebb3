"""The public functions that quantise queries and keys, and keep the cache."""

from torch import Tensor

from . import reference
from ._cache import checks, ops, packed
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
        checks.check_kernel_limits("x", x)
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
        checks.check_kernel_limits("k", k)
        checks.check_not_functionalized()
        call = ops.WRITE_CACHE.prepare(key, tensors, options)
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
