"""Refusals and their messages."""

from torch import Tensor

from .._attention.checks import check_prune_tol
from .._common.arguments import FLOATS, check_int, check_number, check_shape, check_tensor
from .._common.attention.decode.step import Step, check_requests, check_step
from .ops import ForgettingOptions, Options


def check_decode(step: Step, options: Options) -> None:
    check_tensor("g_cache", step.g_cache)
    check_step(step, options.scale)
    if options.window_size is not None:
        check_int("window_size", options.window_size, minimum=1)


def check_count_forgotten(
    g_cache: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    block_table: Tensor | None,
    options: ForgettingOptions,
) -> None:
    check_tensor("g_cache", g_cache, FLOATS)
    check_shape("g_cache", g_cache, "B, Tmax, HQ" if block_table is None else "pages, P, HQ", (None, None, None))
    check_int("key_heads", options.key_heads, minimum=1)
    if g_cache.shape[2] % options.key_heads != 0 or g_cache.shape[2] == 0:
        raise ValueError(f"key_heads must divide g_cache's {g_cache.shape[2]} heads, got {options.key_heads}")
    check_number("logit_bound", options.logit_bound)
    if not options.logit_bound >= 0:
        raise ValueError(f"logit_bound must be at least 0, got {options.logit_bound}")
    check_prune_tol(options.prune_tol)
    check_tensor("cache_seqlens", cache_seqlens)
    check_shape("cache_seqlens", cache_seqlens, "B", (None,))
    batch = (g_cache if block_table is None else cache_seqlens).shape[0]
    check_requests(cache_seqlens, seq_start, block_table, g_cache, batch, options.key_heads)
