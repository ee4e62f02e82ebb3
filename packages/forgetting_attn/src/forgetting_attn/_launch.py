"""Grids and launches of the forward and backward passes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _pipelines, _tuning, _workspace
from ._device import on_device
from ._kernels.backward_keys import grad_keys_kernel
from ._kernels.backward_queries import grad_queries_kernel
from ._kernels.blocks import ROW_FIELDS, SUMMARY_FIELDS
from ._kernels.forward import forward_kernel
from ._kernels.gates import grad_gates_kernel, sum_gates_kernel
from ._kernels.prune import bound_logits_kernel, prune_kernel
from ._pipelines import LAUNCH_OPTIONS, Pipeline, Setup
from ._views import ceil_div, descriptors, heads_per_wave, make_spec, view
from ._workspace import BLOCK

_GATE_HEADS = 4
"""Heads that one program of the gate kernels takes."""


class _Problem(NamedTuple):
    """The sizes that every attention kernel takes, in the order of their parameters."""

    batch_heads: int
    heads: int
    group: int
    slots: int
    first_query: int
    window: int
    scale: float


def _describe(q: Tensor, k: Tensor, plan: Tensor, scale: float, window_size: int | None) -> _Problem:
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    window = keys if window_size is None else min(window_size, keys)
    return _Problem(batch * heads, heads, heads // k.shape[2], plan.shape[1], keys - queries, window, scale)


def _options(tiles: _tuning.Tiles) -> dict[str, Any]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}


def _query_blocks(problem: _Problem) -> int:
    return problem.batch_heads * (problem.slots - problem.first_query // BLOCK)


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
    out, sums, plan = _workspace.allocate(q, v, cu_seqlens, seq_start)
    if out.numel() == 0:
        return out, sums, plan
    problem = _describe(q, k, plan, scale, window_size)
    row = _tuning.select_forward(_pipelines.shape_of(q, k, v))
    blocks = _query_blocks(problem)
    arguments = (sums, plan, *problem, heads_per_wave(k, v) * problem.group)
    with on_device(q.device):
        _prepare(q, k, g, cu_seqlens, seq_start, sums, plan, problem, prune_tol)
        if isinstance(row, Pipeline):
            from ._kernels.by_queries_sm90 import forward_kernel_sm90

            tensors = (*_pipelines.resident_descriptors(q), *_pipelines.streamed_descriptors(row.step, k, v), view(out))
            schedule, spec = _pipelines.new_schedule(q, blocks), make_spec(BLOCK, row.step, k, v, out)
            for setup in _pipelines.forward_setups(row, q.dtype, gated=True):
                kernel = forward_kernel_sm90[_pipelines.grid(q, blocks)]
                kernel(*tensors, schedule, *arguments, spec, setup, **LAUNCH_OPTIONS)
        else:
            forward_kernel[(blocks * (BLOCK // row.queries),)](
                *map(view, (q, k, v, out)),
                *descriptors(row.tma, row.keys, k, v),
                *arguments,
                make_spec(row.queries, row.keys, k, v, q, out),
                row.optimistic and q.dtype == torch.bfloat16,
                **_options(row),
            )
    return out, sums, plan


def _prepare(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    sums: Tensor,
    plan: Tensor,
    problem: _Problem,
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
    sum_gates_kernel[(batch * problem.slots * ceil_div(heads, _GATE_HEADS),)](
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
        BLOCK_HEADS=_GATE_HEADS,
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
    grad_q, grad_k, grad_v, grad_g = _workspace.allocate_grads(q, k, v, g)
    if out.numel() == 0:
        return grad_q, grad_k.zero_(), grad_v.zero_(), grad_g.zero_()
    if grad_out.stride(3) != 1:  # As from `out.sum()`. Each tile is read many times, and could not be vectorised.
        grad_out = grad_out.contiguous()
    # The forward pass made these, but a saved-tensor hook may hand them back in another layout.
    out, sums, plan = out.contiguous(), sums.contiguous(), plan.contiguous()
    problem, shape = _describe(q, k, plan, scale, window_size), _pipelines.shape_of(q, k, v, grad_out)
    rows = sums.new_empty((problem.batch_heads, ROW_FIELDS.value, problem.slots * BLOCK))
    with on_device(q.device):
        _grad_queries(_tuning.select_grad_queries(shape), problem, q, k, v, out, grad_out, grad_q, (sums, plan, rows))
        row = _tuning.select_grad_keys(shape)
        tile_balance = _grad_keys(row, problem, q, k, v, grad_out, grad_k, grad_v, (sums, plan, rows))
        grad_gates_kernel[(q.shape[0] * problem.slots * ceil_div(problem.heads, _GATE_HEADS),)](
            (g, g.stride()),
            (grad_g, grad_g.stride()),
            plan,
            rows,
            tile_balance,
            problem.heads,
            problem.slots,
            TILES_PER_BLOCK=tile_balance.shape[2],
            BLOCK_HEADS=_GATE_HEADS,
            enable_fp_fusion=False,
        )
    return grad_q, grad_k, grad_v, grad_g


def _grad_queries(
    row: _tuning.Tiles | Pipeline,
    problem: _Problem,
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
        from ._kernels.by_queries_sm90 import grad_queries_kernel_sm90

        grad_queries_kernel_sm90[_pipelines.grid(q, _query_blocks(problem))](
            *_pipelines.resident_descriptors(q, grad_out),
            *_pipelines.streamed_descriptors(row.step, k, v),
            *map(view, (out, grad_q)),
            _pipelines.new_schedule(q),
            *arguments,
            make_spec(BLOCK, row.step, k, v, out, grad_q),
            Setup(*row, gated=True),
            **LAUNCH_OPTIONS,
        )
    else:
        grad_queries_kernel[(_query_blocks(problem) * (BLOCK // row.queries),)](
            *map(view, (q, k, v, out, grad_out, grad_q)),
            *descriptors(row.tma, row.keys, k, v),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, out, grad_out, grad_q),
            **_options(row),
        )


def _grad_keys(
    row: _tuning.Tiles | Pipeline,
    problem: _Problem,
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
        from ._kernels.by_keys_sm90 import grad_keys_kernel_sm90

        grad_keys_kernel_sm90[_pipelines.grid(q, blocks)](
            *_pipelines.resident_descriptors(k, v),
            *_pipelines.streamed_descriptors(row.step, q, grad_out),
            *map(view, (grad_k, grad_v)),
            _pipelines.new_schedule(q),
            *arguments,
            make_spec(row.step, BLOCK, grad_k, grad_v),
            Setup(*row, gated=True),
            **LAUNCH_OPTIONS,
        )
    else:
        grad_keys_kernel[(blocks * tiles_per_block,)](
            *map(view, (q, k, v, grad_out, grad_k, grad_v)),
            *descriptors(row.tma, row.queries, q, grad_out),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, grad_out, grad_k, grad_v),
            **_options(row),
        )
    return tile_balance
