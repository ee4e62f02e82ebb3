"""The launches of both passes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.attention.config import Pipeline, Tiles, describe, gives_dq, make_config, padded_width, pipelined_columns
from .._common.attention.early_start import launch_early
from .._common.attention.launch import (
    copies_for_tma,
    empty_entries,
    empty_partials,
    piece_descriptors,
    sum_splits,
    vectorizable,
    view,
    with_length,
)
from .._common.attention.splits import Partials
from .._common.attention.work import TYPICAL_SPLITS, KernelName, block_sizes, combine_tile
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from . import tuning
from .kernels import fused_dq
from .kernels.combine import combine_kernel
from .kernels.row_data import PADDING, ROW_FIELDS
from .launch_pass import Pass, uses_workspace
from .ops import Options, tokens_first
from .workspace import as_mask, make_workspace


def forward(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    options: Options,
) -> Tensor | None:
    check_interpreter("padded_attention", q.dtype)
    q, k, v = tokens_first(options, q, k, v)
    if out.numel() == 0 or k.shape[1] == 0:
        recorder.run(Tensor.zero_, out)
        recorder.run(Tensor.fill_, lse, -torch.inf)
        return None
    recorder.expect(partial(_other_lengths, q, k, v, key_mask, query_mask, options._replace(heads_first=False)))
    q, k, v = copies_for_tma(recorder, q, k, v)
    problem = describe(recorder.device, q, k, v, causal=options.causal)
    row = tuning.select_forward(problem)
    block_rows, block_keys = block_sizes(row)
    workspace = None
    needed = uses_workspace(problem, row, key_mask, None)
    if recorder.for_autograd:
        if needed or uses_workspace(problem, tuning.select_backward_dkdv(problem), key_mask, query_mask):
            workspace = make_workspace(recorder, problem, key_mask, query_mask)
    elif needed:
        workspace = make_workspace(recorder, problem, key_mask, None, tile=block_keys)

    this_pass = Pass(recorder, problem, float(options.scale), key_mask, query_mask, workspace, lse)
    packed = problem.group if isinstance(row, Tiles) else 1
    jobs = problem.batch * problem.heads // packed * ceil_div(problem.queries * packed, block_rows)
    splits, partials = this_pass.count_splits("forward", row, jobs), Partials(lse, lse)
    if splits > 1:
        partials = empty_partials(recorder, lse.numel() * splits, padded_width(problem.value_size))
    this_pass.launch(
        "forward",
        row,
        resident=(q,),
        streamed=(k, v),
        others=(out,),
        jobs=jobs,
        packs_heads=isinstance(row, Tiles),
        lse=lse,
        query_mask=as_mask(query_mask),
        key_lists=this_pass.key_lists(block_keys),
        partials=partials,
        splits=splits,
    )
    if splits > 1:
        _combine(recorder, partials, out, lse, splits)
    return None if workspace is None else workspace.memory


def _combine(recorder: Recorder, partials: Partials, out: Tensor, lse: Tensor, splits: int) -> None:
    (block_splits, warps), size = combine_tile(splits), out.shape[3]
    arguments = (partials, out, lse, splits, size, padded_width(size), block_splits)
    launch_early(recorder, combine_kernel, lse.numel(), *arguments, num_warps=warps, enable_fp_fusion=True)


def backward(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    forward_workspace: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    options: Options,
) -> None:
    q, k, v, dq, dk, dv = tokens_first(options, q, k, v, dq, dk, dv)
    if out.numel() == 0 or k.shape[1] == 0:
        for gradient in (dq, dk, dv):
            recorder.run(Tensor.zero_, gradient)
        return
    # The forward pass made two of these, but a saved-tensor hook may hand them back in another layout.
    out, lse, grad_out = recorder.contiguous(out), recorder.contiguous(lse), vectorizable(recorder, grad_out)
    grad_lse = None if grad_lse is None else recorder.contiguous(grad_lse)
    q, k, v, grad_out = copies_for_tma(recorder, q, k, v, grad_out)
    problem = describe(recorder.device, q, k, v, grad_out, causal=options.causal)
    row, workspace = tuning.select_backward_dkdv(problem), None
    if forward_workspace is not None or uses_workspace(problem, row, key_mask, query_mask):
        workspace = make_workspace(recorder, problem, key_mask, query_mask, filled=forward_workspace)
    row_length = round_up(problem.queries, PADDING.value)
    row_data = recorder.empty((problem.batch * problem.heads, ROW_FIELDS.value, row_length), torch.float32)
    this_pass = Pass(recorder, problem, float(options.scale), key_mask, query_mask, workspace, row_data)

    block_keys, block_queries = block_sizes(row, keys_resident=True)
    launch_dkdv = partial(
        _launch_gradients,
        *(this_pass, "backward_dkdv", row, row_data, (dk, dv)),
        jobs=problem.batch * k.shape[2] * ceil_div(problem.keys, block_keys),
        resident=(k, v),
        streamed=(q, grad_out),
        others=(dk, dv),
        query_mask=as_mask(query_mask),
        query_lists=this_pass.query_lists(block_queries),
    )
    if gives_dq(row):
        rows, columns = problem.batch * problem.heads * row_length, pipelined_columns(problem.key_size)
        sums = recorder.empty((rows, columns), torch.float32)
        counters = recorder.empty((rows // block_queries,), torch.int32)
        config = make_config(problem, fused_dq.BLOCK_QUERIES.value, 0, out, grad_out, dq)
        config = config._replace(block_streamed=block_queries, key_columns=columns)
        around, grid = partial(launch_early, recorder, enable_fp_fusion=True), rows // config.block_queries
        shared = (counters, row_data, row_length, problem.heads, problem.queries, config)
        around(fused_dq.start_dq_kernel_sm90, grid, view(out), view(grad_out), lse, grad_lse, *shared)
        first, second = piece_descriptors(sums, block_queries)
        key_lists = this_pass.key_lists(block_keys)
        launch_dkdv(key_lists=key_lists, dq_first_pieces=first, dq_second_pieces=second, dq_counters=counters)
        around(fused_dq.finish_dq_kernel_sm90, grid, view(dq), sums, this_pass.scale, *shared)
        return

    dq_row = tuning.select_backward_dq(problem)
    block_queries, block_keys = block_sizes(dq_row)
    _launch_gradients(
        *(this_pass, "backward_dq", dq_row, row_data, (dq,)),
        jobs=problem.batch * problem.heads * row_length // block_queries,
        resident=(q, grad_out),
        streamed=(k, v),
        others=(out, dq),
        lse=lse,
        grad_lse=grad_lse,
        key_lists=this_pass.key_lists(block_keys),
    )
    if isinstance(row, Pipeline):
        launch_dkdv(key_lists=None, dq_first_pieces=None, dq_second_pieces=None, dq_counters=None)
    else:
        launch_dkdv()


def _launch_gradients(
    this_pass: Pass,
    name: KernelName,
    row: Tiles | Pipeline,
    row_data: Tensor,
    gradients: tuple[Tensor, ...],
    **arguments: Any,
) -> None:
    recorder, (batch, tokens, heads, _) = this_pass.recorder, gradients[0].shape
    # The queries' kernel also has jobs that only fill in the padding of `row_data`.
    busy_jobs = batch * heads * ceil_div(tokens, block_sizes(row, keys_resident=name == "backward_dkdv")[0])
    splits = this_pass.count_splits(name, row, busy_jobs)
    entries = empty_entries(recorder, gradients, splits) if splits > 1 else this_pass.unused
    this_pass.launch(
        name, row, row_data=row_data, row_length=row_data.shape[2], entries=entries, splits=splits, **arguments
    )
    if splits > 1:
        sum_splits(recorder, this_pass.problem, entries, gradients, splits)


def _other_lengths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    options: Options,
    recorder: Recorder,
) -> None:
    """The calls that follow when the number of keys changes, and in self-attention that of the queries with it."""
    for keys in tuning.TYPICAL_LENGTHS:
        queries = keys if q.shape[1] == k.shape[1] else q.shape[1]
        inputs = (with_length(q, queries), with_length(k, keys), with_length(v, keys))
        out = recorder.empty((*inputs[0].shape[:3], v.shape[3]), q.dtype)
        lse = recorder.empty(out.shape[:3], torch.float32)
        masks = key_mask, None if query_mask is None else with_length(query_mask, queries)
        workspace = forward(recorder, *inputs, *masks, out, lse, options)
        if recorder.for_autograd:
            dq, dk, dv = (recorder.empty(x.shape, x.dtype) for x in inputs)
            backward(recorder, *inputs, *masks, out, lse, out, None, workspace, dq, dk, dv, options)
    for splits in TYPICAL_SPLITS:
        _combine(recorder, Partials(lse, lse), out, lse, splits)
    for gradients in ((dq,), (dk, dv)) if recorder.for_autograd else ():
        sum_splits(recorder, describe(recorder.device, q, k, v), lse, gradients, 2)
