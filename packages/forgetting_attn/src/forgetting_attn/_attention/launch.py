"""Grids and launches of the forward pass."""

import math

import torch
from torch import Tensor

from .._common.attention import pipelines
from .._common.attention.pipelines import FORWARD_OPTIONS, Pipeline
from .._common.attention.views import ceil_div, descriptors, heads_per_wave, make_spec, view
from .._common.device import on_device
from . import tuning, workspace
from .kernels.blocks import SUMMARY_FIELDS
from .kernels.forward import forward_kernel
from .kernels.gates import sum_gates_kernel
from .kernels.prune import bound_logits_kernel, prune_kernel
from .problem import GATE_HEADS, Problem, describe, launch_options, query_blocks
from .workspace import BLOCK


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
    prune_tol: float,
) -> tuple[Tensor, Tensor, Tensor]:
    out, sums, plan = workspace.allocate(q, v, cu_seqlens, seq_start)
    if out.numel() == 0:
        return out, sums, plan
    problem = describe(q, k, plan, scale, window_size)
    row = tuning.select_forward(pipelines.shape_of(q, k, v))
    blocks = query_blocks(problem)
    arguments = (sums, plan, *problem, heads_per_wave(k, v) * problem.group)
    with on_device(q.device):
        prepare(q, k, g, cu_seqlens, seq_start, sums, plan, problem, prune_tol)
        if isinstance(row, Pipeline):
            from .kernels.forward_sm90 import forward_kernel_sm90

            tensors = (*pipelines.resident_descriptors(q), *pipelines.streamed_descriptors(row.step, k, v), view(out))
            schedule, spec = pipelines.new_schedule(q, blocks), make_spec(BLOCK, row.step, k, v, out)
            for setup in pipelines.forward_setups(row, q.dtype, gated=True):
                kernel = forward_kernel_sm90[pipelines.grid(q, blocks)]
                kernel(*tensors, schedule, *arguments, spec, setup, **FORWARD_OPTIONS)
        else:
            forward_kernel[(blocks * (BLOCK // row.queries),)](
                *map(view, (q, k, v, out)),
                *descriptors(row.tma, row.keys, k, v),
                *arguments,
                make_spec(row.queries, row.keys, k, v, q, out),
                row.optimistic and q.dtype == torch.bfloat16,
                **launch_options(row),
            )
    return out, sums, plan


def prepare(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    sums: Tensor,
    plan: Tensor,
    problem: Problem,
    prune_tol: float,
) -> None:
    """Fill in the gate sums and the plan."""
    batch, keys, heads = g.shape
    # With two blocks there is too little to skip, and with a narrow window it is skipped already.
    prunes = prune_tol > 0 and problem.window > 2 * BLOCK
    summary = sums.new_empty((problem.batch_heads, SUMMARY_FIELDS.value, problem.slots)) if prunes else None
    if cu_seqlens is not None:
        boundaries, boundary_strides, count = cu_seqlens, (0, cu_seqlens.stride(0)), cu_seqlens.shape[0]
    elif seq_start is not None:
        boundaries, boundary_strides, count = seq_start, (seq_start.stride(0), 0), 1
    else:
        boundaries, boundary_strides, count = None, (0, 0), 0
    sum_gates_kernel[(batch * problem.slots * ceil_div(heads, GATE_HEADS),)](
        (g, g.stride()),
        boundaries,
        boundary_strides,
        sums,
        plan,
        summary,
        count,
        keys,
        heads,
        problem.slots,
        PACKED=cu_seqlens is not None,
        BLOCK_HEADS=GATE_HEADS,
        enable_fp_fusion=False,
    )
    if prunes:
        grid = (problem.batch_heads * problem.slots,)
        log_tol = math.log2(prune_tol)
        spec = make_spec(BLOCK, BLOCK, k, k, q)
        bound_logits_kernel[grid](
            view(q),
            view(k),
            sums,
            plan,
            summary,
            *problem,
            log_tol,
            SPEC=spec,
            num_warps=max(4, spec.key_width // 16),
            enable_fp_fusion=True,
        )
        prune_kernel[grid](plan, summary, problem.slots, problem.window, log_tol, num_warps=1, enable_fp_fusion=True)
