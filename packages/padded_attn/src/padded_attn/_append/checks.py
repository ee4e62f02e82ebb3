"""Refusals and their messages."""

from torch import Tensor

from .._common.arguments import FLOATS, check_shape, check_tensor
from .._common.attention.decode.step import check_requests
from .._common.overlap import repeats_elements


def check_append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, block_table: Tensor | None
) -> None:
    check_tensor("cache_seqlens", cache_seqlens)
    check_shape("cache_seqlens", cache_seqlens, "B", (None,))
    batch = cache_seqlens.shape[0]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(f"{name}_cache", cache, FLOATS, cache_seqlens.device)
        check_shape(f"{name}_cache", cache, "pages, P, H, D", (batch if block_table is None else None, *[None] * 3))
        if repeats_elements(cache):
            raise ValueError(f"{name}_cache must not be expanded, since it is written; got strides {cache.stride()}")
        check_tensor(name, new, (cache.dtype,), cache.device)
        check_shape(name, new, "B, new tokens, H, D", (batch, None, *cache.shape[2:]))
    check_shape("v", v, "B, new tokens, H, D", (*k.shape[:3], None))
    check_shape("v_cache", v_cache, "pages, P, H, D", (*k_cache.shape[:3], None))
    check_requests(cache_seqlens, None, block_table, k_cache, batch, k.shape[2])
