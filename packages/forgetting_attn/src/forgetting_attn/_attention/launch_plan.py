"""The launches that sum the gates and decide which tiles to skip."""

import math

import torch
from torch import Tensor

from .._common.attention.config import Problem, describe, make_config
from .._common.attention.early_start import launch_early
from .._common.attention.launch import view
from .._common.attention.schedule import MARKS
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div
from .kernels.blocks import SUMMARY_FIELDS, Sizes
from .kernels.gates import Gates, sum_gates_kernel
from .kernels.prune import bound_logits_kernel, prune_kernel
from .kernels.segments import CELL_FIELDS, Boundaries, assign_slots_kernel, survey_cells_kernel
from .kernels.short_gates import short_sum_gates_kernel
from .ops import Options
from .workspace import BLOCK, LONGEST_SHORT, is_crowded, sums_and_plan_shapes

GATE_HEADS = 4
"""Heads that one program of the gate kernels takes."""


def kernel_sizes(problem: Problem, plan: Tensor, options: Options) -> Sizes:
    window = min(options.window_size or problem.keys, problem.keys)
    first_query = problem.keys - problem.queries
    return Sizes(problem.batch * problem.heads, problem.heads, problem.group, plan.shape[1], first_query, window)


def as_gates(g: Tensor) -> Gates:
    return Gates(g, g.stride(0) * 16, g.stride(1), g.stride(2))


def make_plan(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    sums: Tensor,
    plan: Tensor,
    options: Options,
) -> Tensor:
    """Fill in the gate sums and the plan. Returns a schedule for the Hopper kernels."""
    problem = describe(recorder.device, q, k, k)
    sizes = kernel_sizes(problem, plan, options)
    blocks = sizes.batch_heads * sizes.slots
    # With two blocks there is too little to skip, and with a narrow window it is skipped already.
    prunes = options.prune_tol > 0 and sizes.window > 2 * BLOCK
    summary = recorder.empty((sizes.batch_heads, SUMMARY_FIELDS.value, sizes.slots), torch.float32) if prunes else None
    schedule = recorder.empty((MARKS.value + blocks,), torch.int32)
    boundaries, count = None, 0
    if cu_seqlens is not None:
        boundaries, count = Boundaries(cu_seqlens, 0, cu_seqlens.stride(0)), len(cu_seqlens)
    elif seq_start is not None:
        boundaries, count = Boundaries(seq_start, seq_start.stride(0), 0), 1
    cells = extents = None
    if boundaries is not None and is_crowded(problem.keys, sizes.slots):
        (cells, extents), boundaries = _survey(recorder, boundaries, count, problem.keys), None
    launch_early(
        recorder,
        sum_gates_kernel,
        problem.batch * sizes.slots * ceil_div(sizes.heads, GATE_HEADS),
        *(as_gates(g), boundaries, cells, sums, plan, summary, count, problem.keys, sizes.heads, sizes.slots),
        *(schedule, len(schedule)),
        PACKED=cu_seqlens is not None,
        BLOCK_HEADS=GATE_HEADS,
        enable_fp_fusion=False,
    )
    if cells is not None:
        launch_early(
            recorder,
            short_sum_gates_kernel,
            ceil_div(problem.keys, BLOCK) * ceil_div(sizes.heads, GATE_HEADS),
            *(as_gates(g), cells, extents, sums, plan, problem.keys, sizes.heads, sizes.slots),
            BLOCK_HEADS=GATE_HEADS,
            enable_fp_fusion=False,
        )
    if prunes:
        log_tol, config = math.log2(options.prune_tol), make_config(problem, BLOCK, BLOCK, q, k)
        launch_early(
            recorder,
            bound_logits_kernel,
            blocks,
            *(view(q), view(k), sums, plan, summary, *sizes, float(options.scale), log_tol, config),
            num_warps=max(4, config.key_width // 16),
            enable_fp_fusion=True,
        )
        arguments = (plan, summary, sizes.slots, sizes.window, log_tol)
        launch_early(recorder, prune_kernel, blocks, *arguments, num_warps=1, enable_fp_fusion=True)
    return schedule


def _survey(recorder: Recorder, boundaries: Boundaries, count: int, keys: int) -> tuple[Tensor, Tensor]:
    """A crowded row's table of cells, and the extent of each token of its short sequences."""
    cell_count = ceil_div(keys, BLOCK)
    cells = recorder.empty((cell_count + 1, CELL_FIELDS.value), torch.int32)
    extents = recorder.empty((keys,), torch.float32)
    launch_early(recorder, survey_cells_kernel, cell_count, boundaries, cells, extents, count, count.bit_length(), keys)
    launch_early(recorder, assign_slots_kernel, 1, cells, cell_count)
    return cells, extents


def pruned_share(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    share: Tensor,
    options: Options,
) -> None:
    check_interpreter("pruned_share")
    if q.numel() == 0:
        recorder.run(Tensor.zero_, share)
        return
    sums, plan = map(recorder.empty, sums_and_plan_shapes(q, k, cu_seqlens, seq_start), (torch.float32, torch.int32))
    make_plan(recorder, q, k, g, cu_seqlens, seq_start, sums, plan, options)
    sizes = kernel_sizes(describe(recorder.device, q, k, k), plan, options)
    recorder.run(_count_skipped, plan, cu_seqlens, k.shape[1], sizes, share)


def _count_skipped(plan: Tensor, cu_seqlens: Tensor | None, keys: int, sizes: Sizes, share: Tensor) -> None:
    origin, length, number, real, first_kept, *_ = plan.unbind(2)
    start = number * BLOCK
    has_queries = (real != 0) & (start < length) & (origin + length.minimum(start + BLOCK) > sizes.first_query)
    first_visible = (start - sizes.window + 1).clamp(min=0) // BLOCK
    visible = (number - first_visible + 1).where(has_queries, 0).sum(1)
    skipped = (first_kept - first_visible).clamp(min=0).where(has_queries, 0).sum(1)
    if cu_seqlens is not None and is_crowded(keys, sizes.slots):
        # Under a window that hid any of a short sequence's tiles, nothing would be skipped.
        lengths = cu_seqlens.long().clamp(0, keys).diff().clamp(min=0)
        blocks = (lengths.where(lengths <= LONGEST_SHORT, 0) + BLOCK - 1) // BLOCK
        visible += (blocks * (blocks + 1) // 2).sum()
    torch.div(skipped.float(), visible.clamp(min=1), out=share.view(-1))
