"""Grids and launches of the forward and backward passes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _tuning, _workspace
from ._device import device_info, on_device
from ._kernels.backward_keys import grad_keys_kernel
from ._kernels.backward_queries import grad_queries_kernel
from ._kernels.blocks import ROW_FIELDS, SUMMARY_FIELDS
from ._kernels.forward import forward_kernel
from ._kernels.gates import grad_gates_kernel, sum_gates_kernel
from ._kernels.prune import bound_logits_kernel, prune_kernel
from ._views import ceil_div, descriptors, heads_per_wave, make_spec, padded_width, view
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


def _query_tiles(problem: _Problem, tiles: _tuning.Tiles) -> int:
    return (problem.slots - problem.first_query // BLOCK) * (BLOCK // tiles.queries)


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
    tiles = _tuning.select_forward(device_info(q.device), q.dtype, padded_width(max(q.shape[3], v.shape[3])))
    query_tiles = _query_tiles(problem, tiles)
    with on_device(q.device):
        _prepare(q, k, g, cu_seqlens, seq_start, sums, plan, problem, prune_tol)
        forward_kernel[(problem.batch_heads * query_tiles,)](
            *map(view, (q, k, v, out)),
            *descriptors(tiles.tma, tiles.keys, k, v),
            sums,
            plan,
            *problem,
            query_tiles,
            heads_per_wave(k, v) * problem.group,
            SPEC=make_spec(tiles.queries, tiles.keys, k, v, q, out),
            OPTIMISTIC=tiles.optimistic and q.dtype == torch.bfloat16,
            **_options(tiles),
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
    problem = _describe(q, k, plan, scale, window_size)
    choice = (device_info(q.device), q.dtype, padded_width(max(q.shape[3], v.shape[3])))
    rows = sums.new_empty((problem.batch_heads, ROW_FIELDS.value, problem.slots * BLOCK))
    with on_device(q.device):
        tiles = _tuning.select_grad_queries(*choice)
        query_tiles = _query_tiles(problem, tiles)
        grad_queries_kernel[(problem.batch_heads * query_tiles,)](
            *map(view, (q, k, v, out, grad_out, grad_q)),
            *descriptors(tiles.tma, tiles.keys, k, v),
            sums,
            plan,
            rows,
            *problem,
            query_tiles,
            heads_per_wave(k, v) * problem.group,
            SPEC=make_spec(tiles.queries, tiles.keys, k, v, q, out, grad_out, grad_q),
            **_options(tiles),
        )

        tiles = _tuning.select_grad_keys(*choice)
        key_tiles = problem.slots * (BLOCK // tiles.keys)
        tile_balance = sums.new_empty((problem.batch_heads, key_tiles))
        grad_keys_kernel[(problem.batch_heads // problem.group * key_tiles,)](
            *map(view, (q, k, v, grad_out, grad_k, grad_v)),
            *descriptors(tiles.tma, tiles.queries, q, grad_out),
            sums,
            plan,
            rows,
            tile_balance,
            *problem,
            ceil_div(heads_per_wave(q, grad_out), problem.group),
            SPEC=make_spec(tiles.queries, tiles.keys, k, v, q, grad_out, grad_k, grad_v),
            **_options(tiles),
        )

        grad_gates_kernel[(q.shape[0] * problem.slots * ceil_div(problem.heads, _GATE_HEADS),)](
            (g, g.stride()),
            (grad_g, grad_g.stride()),
            plan,
            rows,
            tile_balance,
            problem.heads,
            problem.slots,
            TILES_PER_BLOCK=BLOCK // tiles.keys,
            BLOCK_HEADS=_GATE_HEADS,
            enable_fp_fusion=False,
        )
    return grad_q, grad_k, grad_v, grad_g
