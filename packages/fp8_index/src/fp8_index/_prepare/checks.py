"""Refusals of `prepare_queries` and `prepare_keys`, and their messages."""

from torch import Tensor

from .._cache import packed
from .._cache.checks import check_write_cache
from .._common.arguments import FLOATS, check_flag, check_int, check_number, check_shape, check_tensor
from .._common.launch_cache import Tensors
from .ops import KeyOptions, QueryOptions


def check_queries(tensors: Tensors, options: QueryOptions) -> None:
    q, weights, cos, sin = tensors
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "M, H, D", (None, None, None))
    check_int("the head size of q", q.shape[2], 1)
    check_tensor("weights", weights, FLOATS, q.device)
    check_shape("weights", weights, "M, H", (q.shape[0], q.shape[1]))
    _check_transform("q", q, cos, sin, options)
    check_flag("ue8m0", options.ue8m0)


def check_keys(tensors: Tensors, options: KeyOptions) -> None:
    k, norm_weight, norm_bias, cos, sin, k_cache, k_s_cache, slot_mapping = tensors
    check_write_cache(k, *packed.keys_and_scales(k_cache, k_s_cache), slot_mapping, options.ue8m0)
    for name, parameter in (("norm_weight", norm_weight), ("norm_bias", norm_bias)):
        check_tensor(name, parameter, FLOATS, k.device)
        check_shape(name, parameter, "D", (k.shape[1],))
    check_number("eps", options.eps)
    if not options.eps >= 0:
        raise ValueError(f"eps must be at least 0, got {options.eps}")
    _check_transform("k", k, cos, sin, options)


def _check_transform(name: str, x: Tensor, cos: Tensor, sin: Tensor, options: QueryOptions | KeyOptions) -> None:
    tokens, size = x.shape[0], x.shape[-1]
    check_tensor("cos", cos, FLOATS, x.device)
    check_shape("cos", cos, "M, R / 2", (tokens, None))
    check_tensor("sin", sin, FLOATS, x.device)
    check_shape("sin", sin, "M, R / 2", (tokens, cos.shape[1]))
    if 2 * cos.shape[1] > size:
        raise ValueError(
            f"cos and sin must have one column for each pair of features, so at most {size // 2}, got {cos.shape[1]}"
        )
    check_flag("interleaved", options.interleaved)
    check_flag("hadamard", options.hadamard)
    if options.hadamard and not any(size == 1 << bit for bit in range(31)):
        raise ValueError(f"{name} must have a head size that is a power of two for hadamard=True, got {size}")
