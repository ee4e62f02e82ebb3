"""The public functions that attend to the selected keys, and that train the indexer."""

from typing import Literal, overload

from torch import Tensor

from . import reference
from ._common.arguments import check_tensor
from ._common.attention.heads import autocast
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._common.sharding import is_sharded, on_shards
from ._loss import checks as loss_checks
from ._loss import ops as loss_ops
from ._loss.axes import LOSS_AXES
from ._sparse import checks, ops
from ._sparse.axes import ATTENTION_AXES, TARGET_AXES


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    backend: Backend = None,
) -> Tensor: ...
@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_size: int = 512,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each query to the rows of `kv` that it selects, in prefill, decoding or training.

        out[m, h] = softmax(scale * q[m, h] . kv[indices[m]]) @ kv[indices[m], :value_size]

    Args:
        q: `[M, H, W]` in bfloat16 or float16. Every tensor may have any strides.
        kv: `[N, W]`, `[pages, P, W]` or `[pages, P, 1, W]` in q's dtype. In uint8, with 656 in place of a W of 576, it
            is the engines' FP8 cache, whose rows must be contiguous. A row that is not selected is never read.
        indices: `[M, k]` in int32 or int64, in any order, counting the rows of the whole pool. One outside the pool,
            such as -1, is skipped. One that is repeated counts each time.
        scale: The model's own, which is seldom `W ** -0.5`.
        value_size: At most 512, and at least `W - 64`.
        sinks: `[H]`, one more logit in each head's denominator and log-sum-exp.
        return_lse: Whether to return the natural log-sum-exp too, as float32 `[M, H]`.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `[M, H, value_size]`. A query without keys gives zeros, and without sinks a log-sum-exp of `-inf`. Gradients
        flow from both results to q, the sinks and a float `kv`. That of `kv` is summed with atomics, so its last bits
        repeat only under `torch.use_deterministic_algorithms(True)`.
    """
    q, kv = autocast(q, kv)
    tensors, options = (q, kv, sinks, indices), ops.Options(scale, value_size, return_lse, backend)
    key, call = find_call(sparse_attention, tensors, options)
    if call is None:
        checks.check_attention(q, kv, indices, sinks, scale, value_size, return_lse)
        if is_sharded(*tensors):
            given = {"q": q, "kv": kv, "indices": indices, "sinks": sinks}
            rest = {"scale": scale, "value_size": value_size, "return_lse": return_lse, "backend": backend}
            return on_shards(sparse_attention, ATTENTION_AXES, **given, **rest)
        if not uses_triton(backend, q.device):
            both = reference.sparse_attention(
                q, kv, indices, scale, value_size=value_size, sinks=sinks, return_lse=True
            )
            return both if return_lse else both[0]
        checks.check_kernel_limits(q, value_size)
        call = ops.FORWARD.prepare(key, tensors, options)
    out, lse = call(*tensors)
    return (out, lse) if return_lse else out


def attention_target(
    q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor, scale: float, *, backend: Backend = None
) -> Tensor:
    """The weights of `sparse_attention`, summed over the heads, for `indexer_loss` to learn from.

    Args:
        q, kv, indices, scale: As `sparse_attention` was given them.
        lse: `[M, H]`, as it returned it.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        float32 `[M, k]`, with 0 for a skipped index. It carries no gradient. If heads are sharded, all-reduce it; as a
        DTensor it is then `Partial`.
    """
    q, kv = autocast(q, kv)
    tensors, options = (q, kv, indices, lse), ops.TargetOptions(scale, backend)
    key, call = find_call(attention_target, tensors, options)
    if call is None:
        checks.check_target(*tensors, scale)
        if is_sharded(*tensors):
            given = {"q": q, "kv": kv, "indices": indices, "lse": lse}
            return on_shards(attention_target, TARGET_AXES, **given, scale=scale, backend=backend)
        if not uses_triton(backend, q.device):
            return reference.attention_target(*tensors, scale)
        check_tensor("q", q, checks.HALVES)
        call = ops.TARGET.prepare(key, tensors, options)
    return call(*tensors)[0]


def indexer_loss(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor, *, backend: Backend = None
) -> Tensor:
    """For each query, KL(target / its sum || softmax of the indexer's scores), over the selected keys.

        score[m, j] = sum_h weights[m, h] * relu(q[m, h] . k[indices[m, j]])

    Args:
        q: The indexer's queries, `[M, H, D]` in bfloat16 or float16, with H and D from 1 to 128.
        k: Its keys, `[N, D]`. Every tensor may have any strides.
        weights: `[M, H]` in any float dtype, with the indexer's scale folded in.
        indices: `[M, k]` in int32 or int64. One outside `k`, such as -1, is skipped, and so is its target.
        target: `[M, k]`, not negative. It is a constant.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        float32 `[M]`, with 0 where the target sums to 0. Gradients flow to q, k and the weights. That of k repeats its
        last bits only under `torch.use_deterministic_algorithms(True)`.
    """
    q, k = autocast(q, k)
    tensors, options = (q, k, weights, indices, target), loss_ops.Options(backend)
    key, call = find_call(indexer_loss, tensors, options)
    if call is None:
        loss_checks.check_loss(*tensors)
        if is_sharded(*tensors):
            given = {"q": q, "k": k, "weights": weights, "indices": indices, "target": target}
            return on_shards(indexer_loss, LOSS_AXES, **given, backend=backend)
        if not uses_triton(backend, q.device):
            return reference.indexer_loss(*tensors)
        loss_checks.check_kernel_limits(q)
        call = loss_ops.FORWARD.prepare(key, tensors, options)
    return call(*tensors)[0]
