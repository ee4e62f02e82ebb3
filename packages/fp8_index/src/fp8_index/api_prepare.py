"""The public functions that take the indexer's projections to FP8 queries and cached keys."""

from torch import Tensor

from . import reference
from ._cache.checks import check_kernel_limits, check_not_functionalized
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._prepare import checks, ops


def prepare_queries(
    q: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    hadamard: bool = False,
    ue8m0: bool = False,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]:
    """Rotate and quantise the indexer's queries, in one launch. Nothing is rounded below float32 before the end.

    Args:
        q: `[M, H, D]`, with D from 1 to 16384. Every tensor is float16, bfloat16 or float32, with any strides.
        weights: `[M, H]`: each head's weight, with any constant factor of the scores.
        cos, sin: `[M, R / 2]`: each token's angles. The first R features are rotated, and R is at most D.
        interleaved: Whether features 2i and 2i + 1 form a pair, as in GLM-5, rather than i and i + R / 2, as in
            DeepSeek-V3.2. Either way they keep their places.
        hadamard: Whether to multiply by the Hadamard matrix over `sqrt(D)` after rotating. That spreads out large
            features, and keeps the products with keys that get it too. D must be a power of two.
        ue8m0: Whether to round each scale up to a power of two.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `q` and `q_s` for `fp8_index`: the values as `quantize` gives them, `float8_e4m3fn` `[M, H, D]`, and `weights`
        times their scales, float32 `[M, H]`. Neither carries a gradient.
    """
    tensors, options = (q, weights, cos, sin), ops.QueryOptions(interleaved, hadamard, ue8m0, backend)
    key, call = find_call(prepare_queries, tensors, options)
    if call is None:
        checks.check_queries(tensors, options)
        if not uses_triton(backend, q.device):
            return reference.prepare_queries(*tensors, interleaved=interleaved, hadamard=hadamard, ue8m0=ue8m0)
        check_kernel_limits(q=q, weights=weights, cos=cos, sin=sin)
        call = ops.PREPARE_QUERIES.prepare(key, tensors, options)
    return call(*tensors)


def prepare_keys(
    k: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    hadamard: bool = False,
    ue8m0: bool = False,
    backend: Backend = None,
) -> None:
    """Apply a LayerNorm to the indexer's keys, rotate and quantise them, and store them in the cache, in one launch.

    Args:
        k: `[M, D]`.
        norm_weight, norm_bias, eps: The LayerNorm's. The tensors are `[D]`.
        cos, sin, interleaved, hadamard, ue8m0, backend: As for `prepare_queries`.
        k_cache, k_s_cache, slot_mapping: As for `write_cache`.
    """
    tensors = (k, norm_weight, norm_bias, cos, sin, k_cache, k_s_cache, slot_mapping)
    options = ops.KeyOptions(eps, interleaved, hadamard, ue8m0, backend)
    key, call = find_call(prepare_keys, tensors, options)
    if call is None:
        checks.check_keys(tensors, options)
        if not uses_triton(backend, k.device):
            reference.prepare_keys(*tensors, eps=eps, interleaved=interleaved, hadamard=hadamard, ue8m0=ue8m0)
            return
        check_kernel_limits(k=k, norm_weight=norm_weight, norm_bias=norm_bias, cos=cos, sin=sin)
        check_not_functionalized("prepare_keys")
        call = ops.PREPARE_KEYS.prepare(key, tensors, options)
    call(*tensors)
