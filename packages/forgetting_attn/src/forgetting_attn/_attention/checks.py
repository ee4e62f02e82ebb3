"""Refusals and their messages."""

from torch import Tensor

from .._common.arguments import FLOATS, INDICES, check_int, check_number, check_shape, check_tensor
from .._common.attention.heads import check_heads
from .ops import Options


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu_seqlens: Tensor | None, seq_start: Tensor | None, options: Options
) -> None:
    check_heads(q, k, v, options.scale)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    check_tensor("g", g, FLOATS, q.device)
    check_shape("g", g, "B, Tk, HQ", (batch, keys, q.shape[2]))
    if options.window_size is not None:
        check_int("window_size", options.window_size, minimum=1)
    if seq_start is not None:
        check_tensor("seq_start", seq_start, INDICES, q.device)
        check_shape("seq_start", seq_start, "B", (batch,))
    if queries > keys:
        raise ValueError(f"q must have at most as many tokens as k's {keys}, got {queries}")
    check_prune_tol(options.prune_tol)
    if cu_seqlens is None:
        return
    check_tensor("cu_seqlens", cu_seqlens, INDICES, q.device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")
    if batch != 1 or queries != keys:
        raise ValueError(f"cu_seqlens needs B = 1 and Tq = Tk, got B = {batch}, Tq = {queries} and Tk = {keys}")
    if seq_start is not None:
        raise ValueError("seq_start must be None when cu_seqlens is given; start cu_seqlens at the first real token")


def check_prune_tol(prune_tol: float) -> None:
    check_number("prune_tol", prune_tol)
    if not 0 <= prune_tol < 1:
        raise ValueError(f"prune_tol must be at least 0 and below 1, got {prune_tol}")
