"""Grids and launches of the backward pass."""

from torch import Tensor

from .._common.attention import pipelines
from .._common.attention.pipelines import BACKWARD_OPTIONS, RESIDENT_TOKENS, Pipeline, Setup
from .._common.attention.views import ceil_div, descriptors, heads_per_wave, make_spec, view
from .._common.device import on_device
from . import tuning
from .kernels.backward_dkdv import grad_keys_kernel
from .kernels.backward_dq import grad_queries_kernel
from .kernels.tile_lists import ROW_FIELDS
from .problem import Problem, describe, launch_options, make_plan, mask_argument, tuning_shape


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    if out.numel() == 0 or k.shape[1] == 0:
        for gradient in (grad_q, grad_k, grad_v):
            gradient.zero_()
        return
    if grad_out.stride(3) != 1:  # As from `out.sum()`. Each tile is read many times, and could not be vectorised.
        grad_out = grad_out.contiguous()
    # The forward pass made two of these, but a saved-tensor hook may hand them back in another layout.
    out, lse, grad_lse = out.contiguous(), lse.contiguous(), None if grad_lse is None else grad_lse.contiguous()
    problem = describe(q, k, causal, scale)
    shape = tuning_shape(problem, q, k, v, grad_out)
    row_length = ceil_div(problem.queries, RESIDENT_TOKENS) * RESIDENT_TOKENS
    row_terms = lse.new_empty((problem.batch_heads, ROW_FIELDS.value, row_length))
    with on_device(q.device):
        row = tuning.select_grad_queries(shape)
        _grad_queries(row, problem, q, k, v, key_mask, out, lse, grad_out, grad_lse, row_terms, grad_q)
        row = tuning.select_grad_keys(shape)
        _grad_keys(row, problem, q, k, v, key_mask, query_mask, grad_out, row_terms, grad_k, grad_v)


def _grad_queries(
    row: tuning.Tiles | Pipeline,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    row_terms: Tensor,
    grad_q: Tensor,
) -> None:
    row_length = row_terms.shape[2]
    plan = make_plan(key_mask, row.step if isinstance(row, Pipeline) else row.keys)
    wave = heads_per_wave(k, v) * problem.group
    arguments = (lse, grad_lse, row_terms, row_length, mask_argument(key_mask), plan, *problem, wave)
    if isinstance(row, Pipeline):
        from .kernels.forward_sm90 import grad_queries_kernel_sm90

        grad_queries_kernel_sm90[pipelines.grid(q, problem.batch_heads * row_length // RESIDENT_TOKENS)](
            *pipelines.resident_descriptors(q, grad_out),
            *pipelines.streamed_descriptors(row.step, k, v),
            *map(view, (out, grad_q)),
            pipelines.new_schedule(q),
            *arguments,
            make_spec(RESIDENT_TOKENS, row.step, k, v, out, grad_q),
            Setup(*row, gated=False),
            **BACKWARD_OPTIONS,
        )
    else:
        grad_queries_kernel[(problem.batch_heads * row_length // row.queries,)](
            *map(view, (q, k, v, out, grad_out, grad_q)),
            *descriptors(row.tma, row.keys, k, v),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, out, grad_out, grad_q),
            **launch_options(row),
        )


def _grad_keys(
    row: tuning.Tiles | Pipeline,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    grad_out: Tensor,
    row_terms: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    batch_key_heads = problem.batch_heads // problem.group
    plan = make_plan(query_mask, row.step if isinstance(row, Pipeline) else row.queries)
    wave = ceil_div(heads_per_wave(q, grad_out), problem.group)
    arguments = (
        row_terms,
        row_terms.shape[2],
        mask_argument(key_mask),
        mask_argument(query_mask),
        plan,
        *problem,
        wave,
    )
    if isinstance(row, Pipeline):
        from .kernels.backward_dkdv_sm90 import grad_keys_kernel_sm90

        grad_keys_kernel_sm90[pipelines.grid(q, batch_key_heads * ceil_div(problem.keys, RESIDENT_TOKENS))](
            *pipelines.resident_descriptors(k, v),
            *pipelines.streamed_descriptors(row.step, q, grad_out),
            *map(view, (grad_k, grad_v)),
            pipelines.new_schedule(q),
            *arguments,
            make_spec(row.step, RESIDENT_TOKENS, grad_k, grad_v),
            Setup(*row, gated=False),
            **BACKWARD_OPTIONS,
        )
    else:
        grad_keys_kernel[(batch_key_heads * ceil_div(problem.keys, row.keys),)](
            *map(view, (q, k, v, grad_out, grad_k, grad_v)),
            *descriptors(row.tma, row.queries, q, grad_out),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, grad_out, grad_k, grad_v),
            **launch_options(row),
        )
