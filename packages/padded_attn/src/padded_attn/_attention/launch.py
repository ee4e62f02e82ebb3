"""The launches of both passes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.attention.config import (
    RESIDENT_TOKENS,
    Pipeline,
    Problem,
    Tiles,
    describe,
    make_config,
    padded_width,
    pipelined_columns,
)
from .._common.attention.early_start import starts_early
from .._common.attention.launch import (
    as_schedule,
    empty_entries,
    empty_partials,
    launch_attention,
    sum_splits,
    vectorizable,
    view,
    with_length,
)
from .._common.attention.logits import LogitOptions
from .._common.attention.splits import Partials
from .._common.attention.work import block_sizes, count_splits
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from . import tuning
from .kernels import fused_dq
from .kernels.combine import combine_kernel
from .kernels.row_data import PADDING, ROW_FIELDS
from .kernels.walk import Sizes
from .ops import Options, tokens_first
from .workspace import Workspace, as_mask, make_workspace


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
    problem = describe(recorder.device, q, k, v, causal=options.causal)
    row = tuning.select_forward(problem)
    block_rows, block_keys = block_sizes(row)
    workspace = None
    if recorder.for_autograd and _uses_workspace(problem, row, key_mask, query_mask, backward=True):
        workspace = make_workspace(recorder, problem, key_mask, query_mask)
    elif _uses_workspace(problem, row, key_mask, None, backward=False):
        workspace = make_workspace(recorder, problem, key_mask, None, tile=block_keys)

    packed = problem.group if isinstance(row, Tiles) else 1
    jobs = problem.batch * problem.heads // packed * ceil_div(problem.queries * packed, block_rows)
    splits = count_splits("forward", problem, row, jobs, masked=key_mask is not None)
    partials = Partials(lse, lse)  # A kernel that does not split is the same one, and leaves them alone.
    if splits > 1:
        partials = empty_partials(recorder, lse.numel() * splits, padded_width(problem.value_size))
    _launcher(recorder, problem, options, workspace, lse)(
        "forward",
        problem,
        row,
        resident=(q,),
        streamed=(k, v),
        others=(out,),
        jobs=jobs,
        packs_heads=isinstance(row, Tiles),
        lse=lse,
        query_mask=as_mask(query_mask),
        key_mask=as_mask(key_mask),
        key_lists=_lists(key_mask, workspace and workspace.key_lists, block_keys, lse),
        partials=partials,
        splits=splits,
    )
    if splits > 1:
        _combine(recorder, partials, out, lse, splits)
    return None if workspace is None else workspace.memory


def _combine(recorder: Recorder, partials: Partials, out: Tensor, lse: Tensor, splits: int) -> None:
    (block_splits, warps), size = tuning.select_combine(splits), out.shape[3]
    early = starts_early(recorder.device)
    arguments = (partials, out, lse, splits, size, padded_width(size), block_splits, early)
    recorder.launch(combine_kernel, lse.numel(), *arguments, num_warps=warps, enable_fp_fusion=True, launch_pdl=early)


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
    problem = describe(recorder.device, q, k, v, grad_out, causal=options.causal)
    row, workspace = tuning.select_backward_dkdv(problem), None
    if forward_workspace is not None or _uses_workspace(problem, row, key_mask, query_mask, backward=True):
        workspace = make_workspace(recorder, problem, key_mask, query_mask, filled=forward_workspace)
    of_keys, of_queries = (None, None) if workspace is None else workspace[1:]
    row_length = round_up(problem.queries, PADDING.value)
    row_data = recorder.empty((problem.batch * problem.heads, ROW_FIELDS.value, row_length), torch.float32)

    def launch(name: Any, row: Tiles | Pipeline, jobs: int, gradients: tuple[Tensor, ...], **arguments: Any) -> None:
        splits = count_splits(name, problem, row, jobs, masked=key_mask is not None)
        entries = empty_entries(recorder, gradients, splits) if splits > 1 else row_data
        arguments |= {"row_data": row_data, "row_length": row_length, "key_mask": as_mask(key_mask)}
        launcher = _launcher(recorder, problem, options, workspace, row_data)
        launcher(name, problem, row, jobs=jobs, entries=entries, splits=splits, **arguments)
        if splits > 1:
            sum_splits(recorder, problem, entries, gradients, splits)

    block_keys, block_queries = block_sizes(row, keys_resident=True)
    launch_dkdv = partial(
        launch,
        "backward_dkdv",
        row,
        problem.batch * k.shape[2] * ceil_div(problem.keys, block_keys),
        (dk, dv),
        resident=(k, v),
        streamed=(q, grad_out),
        others=(dk, dv),
        query_mask=as_mask(query_mask),
        query_lists=_lists(query_mask, of_queries, block_queries, row_data),
    )
    if _gives_dq(row):
        rows, columns = problem.batch * problem.heads * row_length, pipelined_columns(problem.key_size)
        sums, counters = (
            recorder.empty((rows, columns), torch.float32),
            recorder.empty((rows // block_queries,), torch.int32),
        )
        config = make_config(problem, fused_dq.BLOCK_QUERIES.value, 0, out, grad_out, dq)
        config = config._replace(
            block_streamed=block_queries, key_columns=columns, starts_early=starts_early(problem.device)
        )
        shared = (counters, row_data, row_length, problem.heads, problem.queries, config)
        around = partial(recorder.launch, enable_fp_fusion=True, launch_pdl=config.starts_early)
        grid = rows // config.block_queries
        around(fused_dq.start_dq_kernel, grid, view(out), view(grad_out), lse, grad_lse, *shared)
        launch_dkdv(key_lists=_lists(key_mask, of_keys, block_keys, row_data), dq_sums=sums, dq_counters=counters)
        around(fused_dq.finish_dq_kernel, grid, view(dq), sums, float(options.scale), *shared)
        return
    dq_row = tuning.select_backward_dq(problem)
    block_queries, block_keys = block_sizes(dq_row)
    launch(
        "backward_dq",
        dq_row,
        problem.batch * problem.heads * row_length // block_queries,
        (dq,),
        resident=(q, grad_out),
        streamed=(k, v),
        others=(out, dq),
        lse=lse,
        grad_lse=grad_lse,
        key_lists=_lists(key_mask, of_keys, block_keys, row_data),
    )
    launch_dkdv(**dict.fromkeys(("key_lists", "dq_sums", "dq_counters") if isinstance(row, Pipeline) else ()))


def _gives_dq(row: Tiles | Pipeline) -> bool:
    return isinstance(row, Pipeline) and "q" in row.gradients


def _uses_workspace(
    problem: Problem, row: Tiles | Pipeline, key_mask: Tensor | None, query_mask: Tensor | None, backward: bool
) -> bool:
    """Whether a pass needs a schedule or tile lists, or gains enough from them to repay their launch."""
    if backward and _gives_dq(tuning.select_backward_dkdv(problem)):
        return True
    masked_lengths = [n for mask, n in ((key_mask, problem.keys), (query_mask, problem.queries)) if mask is not None]
    if problem.is_brief:
        return max(masked_lengths, default=0) > tuning.LONGEST_UNLISTED
    return isinstance(row, Pipeline) or bool(masked_lengths)


def _lists(mask: Tensor | None, by_tile: dict[int, Tensor] | None, tile: int, any_floats: Tensor) -> Tensor | None:
    """A kernel is the same whether its mask is listed or not, so it gets some pointer either way."""
    if mask is None:
        return None
    return any_floats.view(torch.int32) if by_tile is None else by_tile[tile]


def _launcher(
    recorder: Recorder, problem: Problem, options: Options, workspace: Workspace | None, any_floats: Tensor
) -> partial[None]:
    """`launch_attention`, with the arguments that all three kernels take."""
    _, _, batch, heads, group, queries, keys, *_ = problem
    # Without a causal limit, even a whole tile past the last key must be in order.
    sizes = Sizes(
        batch * heads, heads, group, queries, keys, keys - queries if options.causal else keys + RESIDENT_TOKENS
    )
    arguments = {
        "logit_options": LogitOptions(float(options.scale)),
        "listed": int(workspace is not None),
        "launch_pdl": starts_early(problem.device),
    }
    schedule = as_schedule(None if workspace is None else workspace.memory, any_floats)
    return partial(
        launch_attention, recorder, __package__, schedule=schedule, gated=False, **arguments, **sizes._asdict()
    )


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
