"""The launches of both passes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.attention.config import RESIDENT_TOKENS, Pipeline, Problem, Tiles, describe, padded_width
from .._common.attention.launch import block_sizes, empty_partials, launch_attention, vectorizable, with_length
from .._common.attention.logits import LogitOptions
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import round_up
from . import tuning
from .kernels.combine import combine_kernel
from .kernels.row_data import PADDING, ROW_FIELDS
from .kernels.walk import Sizes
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
    whole = problem = describe(recorder.device, q, k, v)
    # A lone query sees every key. The heads that share those keys can then share a tile, and read them only once.
    groups_as_queries = whole.queries == 1 and whole.group > 1
    q_rows, out_rows, row_mask = q, out, query_mask
    if groups_as_queries:
        q_rows, out_rows = (x[:, 0].unflatten(1, (-1, whole.group)).transpose(1, 2) for x in (q, out))
        row_mask = None if query_mask is None else query_mask.expand(q_rows.shape[:2])
        problem = describe(recorder.device, q_rows, k, v)._replace(can_pipeline=False)
        options = options._replace(causal=False)
    row = tuning.select_forward(problem)

    block_keys, uses_workspace = block_sizes(row)[1], _uses_workspace(row, key_mask, problem.keys)
    workspace = None
    if recorder.for_autograd and (uses_workspace or any(_backward_uses_workspace(whole, key_mask, query_mask))):
        workspace = make_workspace(recorder, whole, key_mask, query_mask)
    elif uses_workspace:
        workspace = make_workspace(recorder, whole, key_mask, None, tile=block_keys)

    portable: dict[str, Any] = {}
    splits, partials, width = tuning.count_splits(problem), None, padded_width(problem.value_size)
    if not isinstance(row, Pipeline):
        row = row._replace(tma=row.tma and problem.keys > 2 * block_keys)
        if splits > 1:
            partials = empty_partials(recorder, lse.numel() * splits, width)
        portable = {"partials": partials, "splits": splits, "GROUPS_AS_QUERIES": groups_as_queries}
    _launcher(recorder, problem, options, None if workspace is None else workspace.memory)(
        "forward",
        problem,
        row,
        resident=(q_rows,),
        streamed=(k, v),
        others=(out_rows,),
        resident_tokens=problem.queries,
        lse=lse,
        query_mask=as_mask(row_mask),
        key_mask=as_mask(key_mask),
        key_lists=workspace.key_lists.get(block_keys) if workspace is not None and uses_workspace else None,
        **portable,
    )
    if partials is not None:
        sizes = (splits, problem.value_size, width, tuning.MOST_SPLITS)
        recorder.launch(combine_kernel, lse.numel(), partials, out, lse, *sizes, enable_fp_fusion=True)
    return None if workspace is None else workspace.memory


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
    problem = describe(recorder.device, q, k, v, grad_out)
    dq_row, dkdv_row = tuning.select_backward_dq(problem), tuning.select_backward_dkdv(problem)
    schedule, key_lists, query_lists = None, None, None
    if any(uses := _backward_uses_workspace(problem, key_mask, query_mask)):
        schedule, of_keys, of_queries = make_workspace(
            recorder, problem, key_mask, query_mask, filled=forward_workspace
        )
        key_lists = of_keys.get(block_sizes(dq_row)[1]) if uses[0] else None
        query_lists = of_queries.get(block_sizes(dkdv_row, keys_resident=True)[1]) if uses[1] else None

    row_length = round_up(problem.queries, PADDING.value)
    row_data = recorder.empty((problem.batch * problem.heads, ROW_FIELDS.value, row_length), torch.float32)
    launch = partial(
        _launcher(recorder, problem, options, schedule),
        row_data=row_data,
        row_length=row_length,
        key_mask=as_mask(key_mask),
    )
    launch(
        "backward_dq",
        problem,
        dq_row,
        resident=(q, grad_out),
        streamed=(k, v),
        others=(out, dq),
        resident_tokens=row_length,
        lse=lse,
        grad_lse=None if grad_lse is None else recorder.contiguous(grad_lse),
        key_lists=key_lists,
    )
    launch(
        "backward_dkdv",
        problem,
        dkdv_row,
        resident=(k, v),
        streamed=(q, grad_out),
        others=(dk, dv),
        resident_tokens=problem.keys,
        query_mask=as_mask(query_mask),
        query_lists=query_lists,
    )


def _uses_workspace(
    row: Tiles | Pipeline, mask: Tensor | None, streamed_tokens: int, keys_resident: bool = False
) -> bool:
    """A Hopper kernel needs the schedule. The lists of just two tiles would cost more than they save."""
    return isinstance(row, Pipeline) or (mask is not None and streamed_tokens > 2 * block_sizes(row, keys_resident)[1])


def _backward_uses_workspace(problem: Problem, key_mask: Tensor | None, query_mask: Tensor | None) -> tuple[bool, bool]:
    return (
        _uses_workspace(tuning.select_backward_dq(problem), key_mask, problem.keys),
        _uses_workspace(tuning.select_backward_dkdv(problem), query_mask, problem.queries, keys_resident=True),
    )


def _launcher(recorder: Recorder, problem: Problem, options: Options, schedule: Tensor | None) -> partial[None]:
    """`launch_attention`, with the arguments that all three kernels take."""
    _, _, batch, heads, group, queries, keys, *_ = problem
    # Without a causal limit, even a whole tile past the last key must be in order.
    sizes = Sizes(
        batch * heads, heads, group, queries, keys, keys - queries if options.causal else keys + RESIDENT_TOKENS
    )
    arguments = {"logit_options": LogitOptions(float(options.scale)), **sizes._asdict()}
    return partial(launch_attention, recorder, __package__, schedule=schedule, gated=False, **arguments)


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
