"""The operators of both passes, and the one that counts what pruning skips."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.interpreter import check_interpreter
from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused
from .workspace import sums_and_plan_shapes


class Options(NamedTuple):
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    window_size: int | None
    prune_tol: float = 0.0
    """The backward pass needs none, since it follows the plan."""
    backend: Backend = None


def _empty_results(
    q: Tensor, k: Tensor, v: Tensor, _g: Tensor, cu_seqlens: Tensor | None, seq_start: Tensor | None, _: Options
) -> tuple[Tensor, Tensor, Tensor]:
    sums, plan = sums_and_plan_shapes(q, k, cu_seqlens, seq_start)
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    return out, q.new_empty(sums, dtype=torch.float32), q.new_empty(plan, dtype=torch.int32)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    if ctx.needs_input_grad[3]:
        check_interpreter("parallel_forgetting_attn", tensors[3].dtype)
    ctx.save_for_backward(*tensors[:4], *outputs)


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
    return BACKWARD((grad_out, *ctx.saved_tensors, ctx.workspace), ctx.options)


FORWARD = Operator(
    "forward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? cu_seqlens, Tensor? seq_start, float scale,"
    " SymInt? window_size, float prune_tol) -> (Tensor, Tensor, Tensor)",
    function="parallel_forgetting_attn",
    options=Options,
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=1),
)
BACKWARD = Operator(
    "gradients(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor g, Tensor out, Tensor sums, Tensor plan,"
    " float scale, SymInt? window_size) -> (Tensor, Tensor, Tensor, Tensor)",
    function="parallel_forgetting_attn",
    options=Options,
    not_in_schema=["prune_tol"],
    outputs=lambda _grad_out, q, k, v, g, *_: tuple([x.new_empty(x.shape) for x in (q, k, v, g)]),
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    takes_workspace=True,
)
PRUNED_SHARE = Operator(
    "pruned_share(Tensor q, Tensor k, Tensor g, Tensor? cu_seqlens, Tensor? seq_start, float scale,"
    " SymInt? window_size, float prune_tol) -> Tensor",
    function="pruned_share",
    options=Options,
    outputs=lambda q, *_: (q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32),),
    launcher=f"{__package__}.launch_plan:pruned_share",
)
