"""The public functions."""

from torch import Tensor

from . import reference
from ._attention.checks import check_attention
from ._attention.ops import FORWARD, PRUNED_SHARE, Options
from ._common.arguments import KERNEL_FLOATS, check_tensor
from ._common.attention.heads import autocast, resolve_scale
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._decode.checks import check_decode
from ._decode.ops import DECODE
from ._decode.ops import Options as DecodeOptions


def parallel_forgetting_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    seq_start: Tensor | None = None,
    prune_tol: float = 2**-24,
    backend: Backend = None,
) -> Tensor:
    """Causal attention in which the logit of query i and key j is `scale * q[i].k[j] + g[j+1] + ... + g[i]`.

    Args:
        q: `[B, Tq, HQ, K]` in fp16, bf16 or fp32. With Tq < Tk the queries align with the last keys.
        k: `[B, Tk, H, K]`. HQ is a multiple of H, and K is from 1 to 256.
        v: `[B, Tk, H, V]`. V is from 1 to 256.
        g: `[B, Tk, HQ]`, the logarithms of the forget gates, in any float dtype. `-inf` cuts off the past, and
            positive values are valid.
        scale: Defaults to `K ** -0.5`.
        window_size: Query i sees only keys `i - window_size + 1` to i.
        cu_seqlens: `[N + 1]`, the boundaries of N sequences packed into one row. Needs B = 1 and Tq = Tk. Rows
            outside the boundaries give zeros.
        seq_start: `[B]`, the first real key of each left-padded row. Queries before it give zeros.
        prune_tol: Distant keys are skipped where their total softmax weight is provably below this in every row.
            The default is below float32's rounding. 0 skips nothing.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `[B, Tq, HQ, V]` in q's dtype. Gradients flow to q, k, v and g.
    """
    q, k, v = autocast(q, k, v)
    tensors, options = (q, k, v, g, cu_seqlens, seq_start), Options(scale, window_size, prune_tol, backend)
    key, call = find_call(parallel_forgetting_attn, tensors, options)
    if call is None:
        check_attention(*tensors, options)
        if not uses_triton(backend, q.device):
            return reference.parallel_forgetting_attn(q, k, v, g, scale, window_size, cu_seqlens, seq_start=seq_start)
        check_tensor("q", q, KERNEL_FLOATS)
        call = FORWARD.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    return call(*tensors)[0]


def forgetting_attn_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    g_cache: Tensor,
    cache_seqlens: Tensor,
    scale: float | None = None,
    *,
    window_size: int | None = None,
    seq_start: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """The last row of `parallel_forgetting_attn` for each request, from preallocated caches.

    Args:
        q: `[B, 1, HQ, K]` in fp16, bf16 or fp32.
        k_cache: `[B, Tmax, H, K]`. HQ is a multiple of H, and K is from 1 to 256.
        v_cache: `[B, Tmax, H, V]`. V is from 1 to 256.
        g_cache: `[B, Tmax, HQ]`, each token's own log forget gate (not a running sum), in any float dtype.
        cache_seqlens: `[B]`, how many rows of each cache are live, the new token included. It is clamped to
            `[0, Tmax]`. The other rows are not read.
        scale: Defaults to `K ** -0.5`.
        window_size: Only this many of the newest keys are seen.
        seq_start: `[B]`, the first real row of each left-padded cache.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `[B, 1, HQ, V]` in q's dtype, with zeros for a request that sees no key. It never requires a gradient.
    """
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    tensors, options = (
        (q, k_cache, v_cache, g_cache, cache_seqlens, seq_start),
        DecodeOptions(scale, window_size, backend),
    )
    key, call = find_call(forgetting_attn_decode, tensors, options)
    if call is None:
        check_decode(*tensors, options)
        if not uses_triton(backend, q.device):
            return reference.forgetting_attn_decode(*tensors[:5], scale, window_size=window_size, seq_start=seq_start)
        check_tensor("q", q, KERNEL_FLOATS)
        call = DECODE.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    return call(*tensors)[0]


def pruned_share(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    seq_start: Tensor | None = None,
    prune_tol: float = 2**-24,
    backend: Backend = None,
) -> Tensor:
    """The share of its tiles that `parallel_forgetting_attn` skips, given the same arguments. Runs no attention.

    A tile is 128 queries by 128 keys. One that causality, the window or a sequence boundary hides does not count.

    Returns:
        float32 `[B, HQ]`, from 0 to 1.
    """
    q, k = autocast(q, k)
    tensors, options = (q, k, g, cu_seqlens, seq_start), Options(scale, window_size, prune_tol, backend)
    key, call = find_call(pruned_share, tensors, options)
    if call is None:
        check_attention(q, k, k, g, cu_seqlens, seq_start, options)
        if not uses_triton(backend, q.device):
            return reference.pruned_share(
                q, k, g, scale, window_size, cu_seqlens, seq_start=seq_start, prune_tol=prune_tol
            )
        check_tensor("q", q, KERNEL_FLOATS)
        call = PRUNED_SHARE.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    return call(*tensors)[0]
