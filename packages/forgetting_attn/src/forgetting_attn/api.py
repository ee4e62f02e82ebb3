"""The public functions."""

from torch import Tensor

from . import _checks, _ops, reference
from ._arguments import KERNEL_FLOATS, check_tensor
from ._dispatch import Backend, uses_triton
from ._heads import autocast, resolve_scale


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
    _checks.check_attention(q, k, v, g, scale, window_size, cu_seqlens, seq_start, prune_tol)
    if not uses_triton(backend, q.device):
        return reference.parallel_forgetting_attn(q, k, v, g, scale, window_size, cu_seqlens, seq_start=seq_start)
    check_tensor("q", q, KERNEL_FLOATS)
    return _ops.attend(q, k, v, g, cu_seqlens, seq_start, resolve_scale(scale, q), window_size, prune_tol)
