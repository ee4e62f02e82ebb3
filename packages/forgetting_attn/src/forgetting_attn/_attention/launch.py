"""The launches of both passes."""

from functools import partial

import torch
from torch import Tensor

from .._common.attention.config import Pipeline, Tiles, describe
from .._common.attention.launch import as_schedule, launch_attention, vectorizable, with_length
from .._common.attention.logits import LogitOptions
from .._common.attention.schedule import MARKS
from .._common.attention.work import block_sizes
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div
from . import tuning
from .kernels.blocks import ROW_FIELDS, Sizes
from .kernels.gates import grad_gates_kernel
from .kernels.short_gates import short_grad_gates_kernel
from .launch_plan import GATE_HEADS, as_gates, kernel_sizes, make_plan
from .launch_short import launch_short
from .ops import Options
from .workspace import BLOCK, is_crowded, sums_and_plan_shapes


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
    problem = describe(recorder.device, q, k, v)
    sizes = kernel_sizes(problem, plan, options)
    schedule = make_plan(recorder, q, k, g, cu_seqlens, seq_start, sums, plan, options)
    row, crowded = tuning.select_forward(problem), is_crowded(problem.keys, sizes.slots)
    _launcher(recorder, sizes, sums, plan, schedule, options)(
        "forward",
        problem,
        row,
        resident=(q,),
        streamed=(k, v),
        others=(out,),
        jobs=_query_tiles(sizes, row),
        **_loader_arguments(row, crowded),
    )
    if crowded:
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
    problem = describe(recorder.device, q, k, v, grad_out)
    sizes = kernel_sizes(problem, plan, options)
    dq_row, dkdv_row = tuning.select_backward_dq(problem), tuning.select_backward_dkdv(problem)
    crowded = is_crowded(problem.keys, sizes.slots)
    if schedule is None and Pipeline in (type(dq_row), type(dkdv_row)):
        schedule = recorder.empty((MARKS.value,), torch.int32)
        recorder.run(Tensor.zero_, schedule)

    row_data = recorder.empty((sizes.batch_heads, ROW_FIELDS.value, sizes.slots * BLOCK), torch.float32)
    tiles_per_block = 2 if isinstance(dkdv_row, Pipeline) else BLOCK // dkdv_row.block_keys
    tile_balance = recorder.empty((sizes.batch_heads, sizes.slots, tiles_per_block), torch.float32)
    launch = partial(_launcher(recorder, sizes, sums, plan, schedule, options), all_rows=row_data)
    launch(
        "backward_dq",
        problem,
        dq_row,
        resident=(q, grad_out),
        streamed=(k, v),
        others=(out, dq),
        jobs=_query_tiles(sizes, dq_row),
        **_loader_arguments(dq_row, crowded),
    )
    launch(
        "backward_dkdv",
        problem,
        dkdv_row,
        resident=(k, v),
        streamed=(q, grad_out),
        others=(dk, dv),
        jobs=sizes.batch_heads // sizes.group * sizes.slots * BLOCK // block_sizes(dkdv_row, keys_resident=True)[0],
        tile_balance=tile_balance,
        **_loader_arguments(dkdv_row, crowded),
    )
    recorder.launch(
        grad_gates_kernel,
        problem.batch * sizes.slots * ceil_div(sizes.heads, GATE_HEADS),
        *(as_gates(g), as_gates(dg), plan, row_data, tile_balance, sizes.heads, sizes.slots),
        TILES_PER_BLOCK=tiles_per_block,
        BLOCK_HEADS=GATE_HEADS,
        enable_fp_fusion=False,
    )
    if crowded:
        short = partial(launch_short, recorder, sums=sums, plan=plan, options=options, all_rows=row_data)
        short("backward_dq", problem, tuning.select_short_backward_dq(problem), (q, grad_out, k, v, out, dq))
        short("backward_dkdv", problem, tuning.select_short_backward_dkdv(problem), (k, v, q, grad_out, dk, dv))
        recorder.launch(
            short_grad_gates_kernel,
            ceil_div(problem.keys, BLOCK) * ceil_div(sizes.heads, GATE_HEADS),
            *(as_gates(g), as_gates(dg), sums, plan, row_data, problem.keys, sizes.heads, sizes.slots),
            BLOCK_HEADS=GATE_HEADS,
            enable_fp_fusion=False,
        )


def _launcher(
    recorder: Recorder, sizes: Sizes, sums: Tensor, plan: Tensor, schedule: Tensor | None, options: Options
) -> partial[None]:
    """`launch_attention`, with the arguments that all three kernels take."""
    arguments = {"all_sums": sums, "plan": plan, "logit_options": LogitOptions(float(options.scale)), **sizes._asdict()}
    return partial(
        launch_attention, recorder, __package__, schedule=as_schedule(schedule, sums), gated=True, **arguments
    )


def _loader_arguments(row: Tiles | Pipeline, crowded: bool) -> dict[str, int]:
    return {"crowded": int(crowded)} if isinstance(row, Pipeline) else {}


def _query_tiles(sizes: Sizes, row: Tiles | Pipeline) -> int:
    """Those of the slots from the first query's on."""
    return sizes.batch_heads * (sizes.slots - sizes.first_query // BLOCK) * BLOCK // block_sizes(row)[0]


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
        lengths_and_sequences.append((tuning.TYPICAL_LENGTHS[0], tuning.TYPICAL_LENGTHS[0]))  # A crowded row.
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
