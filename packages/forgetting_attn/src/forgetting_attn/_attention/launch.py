"""The launches of both passes."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.config import Pipeline, Problem, Tiles, describe
from .._common.attention.early_start import launch_early
from .._common.attention.launch import (
    as_schedule,
    copies_for_tma,
    empty_entries,
    empty_partials,
    launch_attention,
    sum_splits,
    vectorizable,
    with_length,
)
from .._common.attention.logits import LogitOptions
from .._common.attention.schedule import MARKS
from .._common.attention.splits import Partials
from .._common.attention.work import TYPICAL_SPLITS, KernelName, block_sizes
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, padded_width
from . import tuning
from .kernels.blocks import ROW_FIELDS, Sizes
from .kernels.gates import grad_gates_kernel
from .kernels.short_gates import short_grad_gates_kernel
from .launch_plan import GATE_HEADS, as_gates, kernel_sizes, make_plan
from .launch_short import launch_short
from .launch_splits import choose_splits, combine_outputs, correct_deltas, count_query_slots
from .ops import Options
from .workspace import BLOCK, is_crowded, sums_and_plan_shapes


class _Pass(NamedTuple):
    """What the attention kernels of one pass have in common."""

    recorder: Recorder
    problem: Problem
    sizes: Sizes
    sums: Tensor
    plan: Tensor
    schedule: Tensor | None
    options: Options

    def launch(self, name: KernelName, row: Tiles | Pipeline, **arguments: Any) -> None:
        problem, sizes, keys_resident = self.problem, self.sizes, name == "backward_dkdv"
        slots = sizes.batch_heads // sizes.group * sizes.slots if keys_resident else count_query_slots(sizes)
        if isinstance(row, Pipeline):
            arguments["crowded"] = int(is_crowded(problem.keys, sizes.slots))
        launch_attention(
            self.recorder,
            __package__,
            name,
            problem,
            row,
            jobs=slots * BLOCK // block_sizes(row, keys_resident)[0],
            schedule=as_schedule(self.schedule, self.sums),
            gated=True,
            all_sums=self.sums,
            plan=self.plan,
            tokens=problem.keys if keys_resident else problem.queries,
            logit_options=LogitOptions(float(self.options.scale)),
            **sizes._asdict(),
            **arguments,
        )


def forward(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    out: Tensor,
    sums: Tensor,
    plan: Tensor,
    options: Options,
) -> Tensor | None:
    check_interpreter("parallel_forgetting_attn", q.dtype)
    if out.numel() == 0:
        return None
    recorder.expect(partial(_other_lengths, q, k, v, g, cu_seqlens, seq_start, options))
    q, k, v = copies_for_tma(recorder, q, k, v)
    problem = describe(recorder.device, q, k, v)
    sizes = kernel_sizes(problem, plan, options)
    schedule = make_plan(recorder, q, k, g, cu_seqlens, seq_start, sums, plan, options)
    row = tuning.select_forward(problem)
    splits = choose_splits("forward", problem, row, sizes)
    partials = Partials(sums, sums)  # A kernel that does not split is the same one, and leaves them alone.
    if splits > 1:
        partials = empty_partials(recorder, out.shape[:3].numel() * splits, padded_width(problem.value_size))
    _Pass(recorder, problem, sizes, sums, plan, schedule, options).launch(
        "forward", row, resident=(q,), streamed=(k, v), others=(out,), partials=partials, splits=splits
    )
    if splits > 1:
        combine_outputs(recorder, partials, out, sums, plan, sizes, splits)
    if is_crowded(problem.keys, sizes.slots):
        short_row = tuning.select_short_forward(problem)
        launch_short(recorder, "forward", problem, short_row, (q, k, v, out), sums, plan, options)
    return schedule


def backward(
    recorder: Recorder,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    out: Tensor,
    sums: Tensor,
    plan: Tensor,
    schedule: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dg: Tensor,
    options: Options,
) -> None:
    if out.numel() == 0:
        for gradient in (dk, dv, dg):
            recorder.run(Tensor.zero_, gradient)
        return
    # The forward pass made three of these, but a saved-tensor hook may hand them back in another layout.
    (out, sums, plan), grad_out = map(recorder.contiguous, (out, sums, plan)), vectorizable(recorder, grad_out)
    q, k, v, grad_out = copies_for_tma(recorder, q, k, v, grad_out)
    problem = describe(recorder.device, q, k, v, grad_out)
    sizes = kernel_sizes(problem, plan, options)
    dq_row, dkdv_row = tuning.select_backward_dq(problem), tuning.select_backward_dkdv(problem)
    if schedule is None and Pipeline in (type(dq_row), type(dkdv_row)):
        schedule = recorder.empty((MARKS.value,), torch.int32)
        recorder.run(Tensor.zero_, schedule)

    row_data = recorder.empty((sizes.batch_heads, ROW_FIELDS.value, sizes.slots * BLOCK), torch.float32)
    tiles_per_block = 2 if isinstance(dkdv_row, Pipeline) else BLOCK // dkdv_row.block_keys
    tile_balance = recorder.empty((sizes.batch_heads, sizes.slots, tiles_per_block), torch.float32)
    this_pass = _Pass(recorder, problem, sizes, sums, plan, schedule, options)
    _launch_dq(this_pass, dq_row, (q, grad_out), (k, v), out, dq, row_data)
    _launch_dkdv(this_pass, dkdv_row, (k, v), (q, grad_out), (dk, dv), row_data, tile_balance)
    launch_early(
        recorder,
        grad_gates_kernel,
        problem.batch * sizes.slots * ceil_div(sizes.heads, GATE_HEADS),
        *(as_gates(g), as_gates(dg), plan, row_data, tile_balance, sizes.heads, sizes.slots),
        TILES_PER_BLOCK=tiles_per_block,
        BLOCK_HEADS=GATE_HEADS,
        enable_fp_fusion=False,
    )
    # These must come last: `sum_splits` writes every row, and those of short sequences from entries that nothing set.
    if is_crowded(problem.keys, sizes.slots):
        short = partial(launch_short, recorder, sums=sums, plan=plan, options=options, all_rows=row_data)
        short("backward_dq", problem, tuning.select_short_backward_dq(problem), (q, grad_out, k, v, out, dq))
        short("backward_dkdv", problem, tuning.select_short_backward_dkdv(problem), (k, v, q, grad_out, dk, dv))
        launch_early(
            recorder,
            short_grad_gates_kernel,
            ceil_div(problem.keys, BLOCK) * ceil_div(sizes.heads, GATE_HEADS),
            *(as_gates(g), as_gates(dg), sums, plan, row_data, problem.keys, sizes.heads, sizes.slots),
            BLOCK_HEADS=GATE_HEADS,
            enable_fp_fusion=False,
        )
    # Then no gate is in any logit, and the running sum holds nothing but rounding errors.
    if options.window_size == 1:
        recorder.run(Tensor.zero_, dg)


def _launch_dq(
    this_pass: _Pass,
    row: Tiles | Pipeline,
    resident: tuple[Tensor, Tensor],
    streamed: tuple[Tensor, Tensor],
    out: Tensor,
    dq: Tensor,
    row_data: Tensor,
) -> None:
    recorder, problem, sizes, *_ = this_pass
    splits = choose_splits("backward_dq", problem, row, sizes)
    entries = row_sums = row_data
    if splits > 1:
        entries = empty_entries(recorder, (dq,), splits)
        row_sums = recorder.empty((count_query_slots(sizes), splits, BLOCK), torch.float32)
    arguments = {"all_rows": row_data, "entries": entries, "row_sums": row_sums, "splits": splits}
    this_pass.launch("backward_dq", row, resident=resident, streamed=streamed, others=(out, dq), **arguments)
    if splits > 1:
        sum_splits(recorder, problem, entries, (dq,), splits)
        correct_deltas(recorder, row_sums, row_data, this_pass.plan, sizes, splits)


def _launch_dkdv(
    this_pass: _Pass,
    row: Tiles | Pipeline,
    resident: tuple[Tensor, Tensor],
    streamed: tuple[Tensor, Tensor],
    gradients: tuple[Tensor, Tensor],
    row_data: Tensor,
    tile_balance: Tensor,
) -> None:
    recorder, problem, sizes, *_ = this_pass
    splits = choose_splits("backward_dkdv", problem, row, sizes)
    entries = empty_entries(recorder, gradients, splits) if splits > 1 else row_data
    arguments = {"all_rows": row_data, "tile_balance": tile_balance, "entries": entries, "splits": splits}
    this_pass.launch("backward_dkdv", row, resident=resident, streamed=streamed, others=gradients, **arguments)
    if splits > 1:
        sum_splits(recorder, problem, entries, gradients, splits)


def _other_lengths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    seq_start: Tensor | None,
    options: Options,
    recorder: Recorder,
) -> None:
    lengths_and_sequences = [(length, 1) for length in tuning.TYPICAL_LENGTHS]
    if cu_seqlens is not None:
        lengths_and_sequences += [(length, length) for length in tuning.TYPICAL_LENGTHS]  # Crowded rows.
    for length, sequences in lengths_and_sequences:
        q, k, v, g = (with_length(x, length) for x in (q, k, v, g))
        if cu_seqlens is not None:
            cu_seqlens = cu_seqlens.new_empty_strided((sequences + 1,), cu_seqlens.stride())
        out = recorder.empty((*q.shape[:3], v.shape[3]), q.dtype)
        sums, plan = map(
            recorder.empty, sums_and_plan_shapes(q, k, cu_seqlens, seq_start), (torch.float32, torch.int32)
        )
        schedule = forward(recorder, q, k, v, g, cu_seqlens, seq_start, out, sums, plan, options)
        if recorder.for_autograd:
            dq, dk, dv, dg = (recorder.empty(x.shape, x.dtype) for x in (q, k, v, g))
            backward(recorder, out, q, k, v, g, out, sums, plan, schedule, dq, dk, dv, dg, options)

    # Which lengths are split depends on the batch and the heads, so these are named outright.
    problem = describe(recorder.device, q, k, v)
    sizes = kernel_sizes(problem, plan, options)
    for splits in TYPICAL_SPLITS:
        combine_outputs(recorder, Partials(sums, sums), out, sums, plan, sizes, splits)
    if recorder.for_autograd:
        correct_deltas(recorder, sums, sums, plan, sizes, 2)
        for gradients in ((dq,), (dk, dv)):
            sum_splits(recorder, problem, sums, gradients, 2)
