"""Refusals and their messages."""

from torch import Tensor

from .._attention.checks import check_gated_heads
from .._common.arguments import FLOATS, INDICES, check_shape, check_tensor
from .ops import Options


def check_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    g_cache: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    options: Options,
) -> None:
    # The caches are checked under their own names first. The common checks would call them k, v and g.
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "B, 1, HQ, K", (None, 1, None, None))
    batch, _, heads, key_size = q.shape
    check_tensor("k_cache", k_cache, (q.dtype,), q.device)
    check_shape("k_cache", k_cache, "B, Tmax, H, K", (batch, None, None, key_size))
    _, capacity, key_heads, _ = k_cache.shape
    check_tensor("v_cache", v_cache, (q.dtype,), q.device)
    check_shape("v_cache", v_cache, "B, Tmax, H, V", (batch, capacity, key_heads, None))
    check_tensor("g_cache", g_cache, FLOATS, q.device)
    check_shape("g_cache", g_cache, "B, Tmax, HQ", (batch, capacity, heads))
    check_tensor("cache_seqlens", cache_seqlens, INDICES, q.device)
    check_shape("cache_seqlens", cache_seqlens, "B", (batch,))
    check_gated_heads(q, k_cache, v_cache, g_cache, options.scale, options.window_size, seq_start)
