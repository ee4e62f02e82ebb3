"""Grids and launches of the backward pass."""

import torch
from torch import Tensor

from .._common.attention import pipelines
from .._common.attention.pipelines import BACKWARD_OPTIONS, Pipeline, Setup
from .._common.attention.views import ceil_div, descriptors, heads_per_wave, make_spec, view
from .._common.device import on_device
from . import tuning
from . import workspace as attention_workspace
from .kernels.backward_dkdv import grad_keys_kernel
from .kernels.backward_dq import grad_queries_kernel
from .kernels.blocks import ROW_FIELDS
from .kernels.gates import grad_gates_kernel
from .problem import GATE_HEADS, Problem, describe, launch_options, query_blocks
from .workspace import BLOCK


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    out: Tensor,
    sums: Tensor,
    plan: Tensor,
    scale: float,
    window_size: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v, grad_g = attention_workspace.allocate_grads(q, k, v, g)
    if out.numel() == 0:
        return grad_q, grad_k.zero_(), grad_v.zero_(), grad_g.zero_()
    if grad_out.stride(3) != 1:  # As from `out.sum()`. Each tile is read many times, and could not be vectorised.
        grad_out = grad_out.contiguous()
    # The forward pass made these, but a saved-tensor hook may hand them back in another layout.
    out, sums, plan = out.contiguous(), sums.contiguous(), plan.contiguous()
    problem, shape = describe(q, k, plan, scale, window_size), pipelines.shape_of(q, k, v, grad_out)
    rows = sums.new_empty((problem.batch_heads, ROW_FIELDS.value, problem.slots * BLOCK))
    with on_device(q.device):
        _grad_queries(tuning.select_grad_queries(shape), problem, q, k, v, out, grad_out, grad_q, (sums, plan, rows))
        row = tuning.select_grad_keys(shape)
        tile_balance = _grad_keys(row, problem, q, k, v, grad_out, grad_k, grad_v, (sums, plan, rows))
        grad_gates_kernel[(q.shape[0] * problem.slots * ceil_div(problem.heads, GATE_HEADS),)](
            (g, g.stride()),
            (grad_g, grad_g.stride()),
            plan,
            rows,
            tile_balance,
            problem.heads,
            problem.slots,
            TILES_PER_BLOCK=tile_balance.shape[2],
            BLOCK_HEADS=GATE_HEADS,
            enable_fp_fusion=False,
        )
    return grad_q, grad_k, grad_v, grad_g


def _grad_queries(
    row: tuning.Tiles | Pipeline,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad_out: Tensor,
    grad_q: Tensor,
    workspace: tuple[Tensor, Tensor, Tensor],
) -> None:
    arguments = (*workspace, *problem, heads_per_wave(k, v) * problem.group)
    if isinstance(row, Pipeline):
        from .kernels.forward_sm90 import grad_queries_kernel_sm90

        grad_queries_kernel_sm90[pipelines.grid(q, query_blocks(problem))](
            *pipelines.resident_descriptors(q, grad_out),
            *pipelines.streamed_descriptors(row.step, k, v),
            *map(view, (out, grad_q)),
            pipelines.new_schedule(q),
            *arguments,
            make_spec(BLOCK, row.step, k, v, out, grad_q),
            Setup(*row, gated=True),
            **BACKWARD_OPTIONS,
        )
    else:
        grad_queries_kernel[(query_blocks(problem) * (BLOCK // row.queries),)](
            *map(view, (q, k, v, out, grad_out, grad_q)),
            *descriptors(row.tma, row.keys, k, v),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, out, grad_out, grad_q),
            **launch_options(row),
        )


def _grad_keys(
    row: tuning.Tiles | Pipeline,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    workspace: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """Returns each tile's sum of BALANCE, `[batch x head, slot, tile]`."""
    tiles_per_block = 2 if isinstance(row, Pipeline) else BLOCK // row.keys
    tile_balance = q.new_empty((problem.batch_heads, problem.slots, tiles_per_block), dtype=torch.float32)
    blocks = problem.batch_heads // problem.group * problem.slots
    arguments = (*workspace, tile_balance, *problem, ceil_div(heads_per_wave(q, grad_out), problem.group))
    if isinstance(row, Pipeline):
        from .kernels.backward_dkdv_sm90 import grad_keys_kernel_sm90

        grad_keys_kernel_sm90[pipelines.grid(q, blocks)](
            *pipelines.resident_descriptors(k, v),
            *pipelines.streamed_descriptors(row.step, q, grad_out),
            *map(view, (grad_k, grad_v)),
            pipelines.new_schedule(q),
            *arguments,
            make_spec(row.step, BLOCK, grad_k, grad_v),
            Setup(*row, gated=True),
            **BACKWARD_OPTIONS,
        )
    else:
        grad_keys_kernel[(blocks * tiles_per_block,)](
            *map(view, (q, k, v, grad_out, grad_k, grad_v)),
            *descriptors(row.tma, row.queries, q, grad_out),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, grad_out, grad_k, grad_v),
            **launch_options(row),
        )
    return tile_balance
