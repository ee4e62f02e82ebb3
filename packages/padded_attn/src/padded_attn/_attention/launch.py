"""The launches of both passes."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.config import Pipeline, Tiles, describe, gives_dq, make_config, pipelined_columns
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
from .._common.sizes import ceil_div, padded_width, round_up
from . import tuning
from .inputs import Inputs, Options, as_batches
from .kernels import fused_dq
from .kernels.combine import combine_kernel
from .kernels.row_data import PADDING, ROW_FIELDS
from .launch_delta_correction import correct_delta, gradients_cancel
from .launch_gradients_of_options import launch_grad_bias, launch_grad_sinks
from .launch_pass import Pass, begin_pass, uses_workspace
from .option_arguments import describe_call
from .workspace import as_mask, make_workspace


class _Results(NamedTuple):
    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


class _Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    sinks: Tensor | None = None
    bias: Tensor | None = None


def forward(recorder: Recorder, *arguments: Any) -> Tensor | None:
    """Takes the leading fields of `Inputs`, the two results and the options."""
    *tensors, out, lse, options = arguments
    inputs = Inputs(*tensors)
    check_interpreter("padded_attention", out.dtype)
    q, k, v = as_batches(inputs, options, *inputs[:3])
    out, lse = _results_as_batches(inputs, out, lse)
    if out.numel() == 0 or k.shape[1] == 0:
        recorder.run(Tensor.zero_, out)
        recorder.run(Tensor.fill_, lse, -torch.inf)
        return None
    if inputs.bias is None:  # Its strides at other lengths are unknown.
        recorder.expect(partial(_other_lengths, Inputs(q, k, v, *inputs[3:]), options))
    return _forward(recorder, Inputs(q, k, v, *inputs[3:]), out, lse, options)


def _results_as_batches(inputs: Inputs, *results: Any) -> list[Any]:
    return [x if x is None or inputs.cu_seqlens_q is None else x[None] for x in results]


def _forward(recorder: Recorder, inputs: Inputs, out: Tensor, lse: Tensor, options: Options) -> Tensor | None:
    key_mask, query_mask = inputs.key_mask, inputs.query_mask
    q, k, v = copies_for_tma(recorder, *inputs[:3])
    problem = describe_call(recorder, Inputs(q, k, v, *inputs[3:]), options)
    row = tuning.select_forward(problem)
    block_rows, block_keys = block_sizes(row)
    workspace = None
    needed = uses_workspace(problem, row, key_mask, None)
    if recorder.for_autograd:
        if needed or uses_workspace(problem, tuning.select_backward_dkdv(problem), key_mask, query_mask):
            workspace = make_workspace(recorder, problem, inputs)
    elif needed:
        workspace = make_workspace(recorder, problem, inputs._replace(query_mask=None), tile=block_keys)

    this_pass = begin_pass(recorder, problem, inputs, options, workspace, lse)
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


def backward(recorder: Recorder, *arguments: Any) -> None:
    """For a plain call, which has neither of the last two gradients."""
    backward_with_options(recorder, *arguments[:-1], None, None, arguments[-1])


def backward_with_options(recorder: Recorder, *arguments: Any) -> None:
    """Takes the leading fields of `Inputs`, and then what is named here."""
    *tensors, out, lse, grad_out, grad_lse, workspace, dq, dk, dv, grad_sinks, grad_bias, options = arguments
    inputs = Inputs(*tensors)
    q, k, v, dq, dk, dv = as_batches(inputs, options, *inputs[:3], dq, dk, dv)
    grad_sinks, grad_bias = None if inputs.sinks is None else grad_sinks, grad_bias if options.with_grad_bias else None
    gradients = _Gradients(dq, dk, dv, grad_sinks, grad_bias)
    if out.numel() == 0 or k.shape[1] == 0:
        for gradient in gradients:
            if gradient is not None:
                recorder.run(Tensor.zero_, gradient)
        return
    results = _Results(*_results_as_batches(inputs, out, lse, grad_out, grad_lse))
    _backward(recorder, Inputs(q, k, v, *inputs[3:]), results, workspace, gradients, options)


def _backward(
    recorder: Recorder,
    inputs: Inputs,
    results: _Results,
    forward_workspace: Tensor | None,
    gradients: _Gradients,
    options: Options,
) -> None:
    (out, lse, grad_out, grad_lse), (dq, dk, dv) = results, gradients[:3]
    key_mask, query_mask = inputs.key_mask, inputs.query_mask
    # The forward pass made two of these, but a saved-tensor hook may hand them back in another layout.
    out, lse, grad_out = recorder.contiguous(out), recorder.contiguous(lse), vectorizable(recorder, grad_out)
    grad_lse = None if grad_lse is None else recorder.contiguous(grad_lse)
    q, k, v, grad_out = copies_for_tma(recorder, *inputs[:3], grad_out)
    problem = describe_call(recorder, Inputs(q, k, v, *inputs[3:]), options, grad_out)
    row, workspace = tuning.select_backward_dkdv(problem), None
    if forward_workspace is not None or uses_workspace(problem, row, key_mask, query_mask):
        workspace = make_workspace(recorder, problem, inputs, filled=forward_workspace)
    row_length = round_up(problem.queries, PADDING.value)
    row_data = recorder.empty((problem.batch * problem.heads, ROW_FIELDS.value, row_length), torch.float32)
    this_pass = begin_pass(recorder, problem, inputs, options, workspace, row_data)
    if gradients_cancel(problem, gradients.bias):
        grad_lse = correct_delta(this_pass, (q, grad_out, k, v, out), lse, grad_lse)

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
        around(fused_dq.finish_dq_kernel_sm90, grid, view(dq), sums, float(options.scale), *shared)
    else:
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
    if gradients.sinks is not None:
        launch_grad_sinks(this_pass, row_data, gradients.sinks)
    if gradients.bias is not None:
        launch_grad_bias(this_pass, (q, grad_out, k, v), row_data, gradients.bias)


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


def _other_lengths(given: Inputs, options: Options, recorder: Recorder) -> None:
    """The calls that follow when the number of keys changes, and in self-attention that of the queries with it."""
    q, k, v = given[:3]
    for keys in tuning.TYPICAL_LENGTHS:
        queries = keys if q.shape[1] == k.shape[1] else q.shape[1]
        inputs = Inputs(with_length(q, queries), with_length(k, keys), with_length(v, keys), *given[3:])
        out = recorder.empty((*inputs.q.shape[:3], v.shape[3]), q.dtype)
        lse = recorder.empty(out.shape[:3], torch.float32)
        workspace = _forward(recorder, inputs, out, lse, options)
        if recorder.for_autograd:
            dq, dk, dv = (recorder.empty(x.shape, x.dtype) for x in inputs[:3])
            gradients = _Gradients(dq, dk, dv, given.sinks)
            _backward(recorder, inputs, _Results(out, lse, out, None), workspace, gradients, options)
    for splits in TYPICAL_SPLITS:
        _combine(recorder, Partials(lse, lse), out, lse, splits)
    for summed in ((dq,), (dk, dv)) if recorder.for_autograd else ():
        sum_splits(recorder, describe(recorder.device, q, k, v), lse, summed, 2)
