"""Counts the tiles that the forward pass's plan leaves out. Triton is imported at the first launch."""

import torch
from torch import Tensor

from .._common.device import on_device
from .._common.dispatch import OP_NAMESPACE, is_traced
from .._common.interpreter import check_interpreter
from . import workspace
from .workspace import BLOCK


def pruned_share(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
    prune_tol: float,
) -> Tensor:
    count = _count_op if is_traced(q, k, g, cu_seqlens, seq_start) else _count
    return count(q.detach(), k.detach(), g.detach(), cu_seqlens, seq_start, scale, window_size, prune_tol)


def _count(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
    prune_tol: float,
) -> Tensor:
    from . import launch
    from . import problem as attention_problem

    check_interpreter("pruned_share")
    batch, _, heads, _ = q.shape
    if q.numel() == 0:
        return q.new_zeros((batch, heads), dtype=torch.float32)
    _, sums, plan = workspace.allocate(q, k[..., :0], cu_seqlens, seq_start)
    problem = attention_problem.describe(q, k, plan, float(scale), window_size)
    with on_device(q.device):
        launch.prepare(q, k, g, cu_seqlens, seq_start, sums, plan, problem, prune_tol)

    origin, length, number, real, first_kept, _ = plan.unbind(2)
    start = number * BLOCK
    has_queries = (real != 0) & (start < length) & (origin + length.minimum(start + BLOCK) > problem.first_query)
    first_visible = (start - problem.window + 1).clamp(min=0) // BLOCK
    visible = (number - first_visible + 1).where(has_queries, 0).sum(1)
    skipped = (first_kept - first_visible).clamp(min=0).where(has_queries, 0).sum(1)
    return (skipped.float() / visible.clamp(min=1)).view(batch, heads)


_count_op = torch.library.custom_op(f"{OP_NAMESPACE}::pruned_share", _count, mutates_args=())
_count_op.register_fake(lambda q, *_: q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32))
