"""The function that the integrations call."""

from torch import Tensor

from .._common.arguments import KERNEL_FLOATS, check_tensor
from .._common.dispatch import Backend, uses_triton
from .._common.launch_cache import find_call
from . import reference
from .checks import check_append
from .ops import APPEND, Options


def append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    *,
    backend: Backend = None,
) -> None:
    """Write `k` and `v`, `[B, new tokens, H, D]`, after each request's `cache_seqlens` tokens.

    The caches and the table are those of `paged_attention`. A token is dropped if its position is negative or beyond
    the request's pages, or if its page lies outside the pool. A row that is named twice gets any mix of its tokens.
    """
    tensors, options = (k, v, k_cache, v_cache, cache_seqlens, block_table), Options(backend)
    key, call = find_call(append, tensors, options)
    if call is None:
        check_append(*tensors)
        if not uses_triton(backend, k.device):
            reference.append(*tensors)
            return
        check_tensor("k", k, KERNEL_FLOATS)
        call = APPEND.prepare(key, tensors, options)
    call(*tensors)
