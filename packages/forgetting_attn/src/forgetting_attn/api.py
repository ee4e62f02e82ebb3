"""The public functions."""

from torch import Tensor

from . import reference
from ._attention.axes import attention_axes
from ._attention.checks import check_attention
from ._attention.ops import FORWARD, PRUNED_SHARE, Options
from ._common.arguments import KERNEL_FLOATS, check_tensor
from ._common.attention.decode.step import Step
from ._common.attention.heads import autocast, resolve_scale
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._common.sharding import is_sharded, on_shards
from ._decode.checks import check_count_forgotten, check_decode
from ._decode.ops import COUNT_FORGOTTEN, DECODE, ForgettingOptions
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
        if is_sharded(*tensors):
            given = {"q": q, "k": k, "v": v, "g": g, "cu_seqlens": cu_seqlens, "seq_start": seq_start}
            rest = {"scale": scale, "window_size": window_size, "prune_tol": prune_tol, "backend": backend}
            return on_shards(parallel_forgetting_attn, attention_axes(cu_seqlens is not None), **given, **rest)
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
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """The last rows of `parallel_forgetting_attn` for each request, from preallocated caches.

    Args:
        q: `[B, Sq, HQ, K]` in fp16, bf16 or fp32, or `[T, HQ, K]` with `cu_seqlens_q`. A request's last query stands
            at its last key.
        k_cache: `[B, Tmax, H, K]`. HQ is a multiple of H, and K is from 1 to 256.
        v_cache: `[B, Tmax, H, V]`. V is from 1 to 256.
        g_cache: `[B, Tmax, HQ]`, each token's own log forget gate (not a running sum), in any float dtype.
        cache_seqlens: `[B]`, how many rows of each cache are live, the new tokens included. It is clamped to
            `[0, Tmax]`. The other rows have no effect, even as NaN.
        scale: Defaults to `K ** -0.5`.
        window_size: A query sees only this many keys, its own included.
        seq_start: `[B]` or `[B, H]`, the first row that is seen: after left padding, or from `count_forgotten`.
        block_table: `[B, N]`. With it the caches are `[pages, P, ...]`, where P is a power of two, and Tmax is N x P.
            Token t of request b is row `t % P` of page `block_table[b, t // P]`. A page outside the pool is hidden,
            and so are its gates.
        cu_seqlens_q: `[B + 1]`, never decreasing. Request b has the queries from entry b up to entry b + 1, if any.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        q's shape and dtype with V features. A query that sees no key, or belongs to no request, gives zeros. It never
        requires a gradient.
    """
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    tensors = (q, k_cache, v_cache, g_cache, cache_seqlens, seq_start, block_table, cu_seqlens_q)
    options = DecodeOptions(scale, window_size, backend)
    key, call = find_call(forgetting_attn_decode, tensors, options)
    if call is None:
        check_decode(Step(*tensors), options)
        if not uses_triton(backend, q.device):
            return reference.forgetting_attn_decode(
                *tensors[:5],
                scale,
                window_size=window_size,
                seq_start=seq_start,
                block_table=block_table,
                cu_seqlens_q=cu_seqlens_q,
            )
        check_tensor("q", q, KERNEL_FLOATS)
        call = DECODE.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    return call(*tensors)[0]


def count_forgotten(
    g_cache: Tensor,
    cache_seqlens: Tensor,
    logit_bound: float,
    key_heads: int,
    *,
    seq_start: Tensor | None = None,
    block_table: Tensor | None = None,
    prune_tol: float = 2**-24,
    backend: Backend = None,
) -> Tensor:
    """How many of each request's oldest keys have a total softmax weight that is provably below `prune_tol`.

    That holds for the query of the newest token that `cache_seqlens` counts, and for every later one. So pass the
    result to `forgetting_attn_decode` as `seq_start` for as many steps as you like, and free the pages that lie wholly
    before `result.amin(1)`. It requires that no gate is positive, which `logsigmoid` ensures.

    Args:
        logit_bound: At least `abs(scale * q.k)` for every query and key. If both have an RMS of at most 1, as
            QK-norm without weights gives, that is `scale * K`.
        key_heads: H. A key is forgotten once all the query heads of its group have forgotten it.
        seq_start: `[B]` or `[B, H]`. No earlier gate is read. Once pages have been freed, pass the previous result.

    The other arguments are those of `forgetting_attn_decode` and `parallel_forgetting_attn`.

    Returns:
        int32 `[B, H]`, at least `seq_start` clamped to Tmax. The newest key is never forgotten.
    """
    tensors = (g_cache, cache_seqlens, seq_start, block_table)
    options = ForgettingOptions(logit_bound, key_heads, prune_tol, backend)
    key, call = find_call(count_forgotten, tensors, options)
    if call is None:
        check_count_forgotten(*tensors, options)
        if not uses_triton(backend, g_cache.device):
            return reference.count_forgotten(
                *tensors[:2], logit_bound, key_heads, seq_start=seq_start, block_table=block_table, prune_tol=prune_tol
            )
        call = COUNT_FORGOTTEN.prepare(key, tensors, options)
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
