"""Grids and launches of the forward and backward passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _pipelines, _tuning
from ._device import on_device
from ._kernels.backward_keys import grad_keys_kernel
from ._kernels.backward_queries import grad_queries_kernel
from ._kernels.forward import forward_kernel
from ._kernels.plan import PLAN_FIELDS, ROW_FIELDS, plan_kernel
from ._pipelines import LAUNCH_OPTIONS, RESIDENT_TOKENS, Pipeline, Setup
from ._views import ceil_div, descriptors, heads_per_wave, make_spec, view

_PLAN_TOKENS = 8192
"""How much of a mask's row is sorted in one step."""


class _Problem(NamedTuple):
    """The sizes that every attention kernel takes, in the order of their parameters."""

    batch_heads: int
    heads: int
    group: int
    queries: int
    keys: int
    reach: int
    """Query i sees the keys up to i + reach."""
    scale: float


def _describe(q: Tensor, k: Tensor, causal: bool, scale: float) -> _Problem:
    batch, queries, heads, _ = q.shape
    _, keys, k_heads, _ = k.shape
    reach = keys - queries if causal else keys + RESIDENT_TOKENS
    return _Problem(batch * heads, heads, heads // k_heads, queries, keys, reach, scale)


def _shape(problem: _Problem, *tensors: Tensor) -> _pipelines.Shape:
    shape = _pipelines.shape_of(*tensors)
    return shape if problem.scale > 0 else shape._replace(can_pipeline=False)


def _options(tiles: _tuning.Tiles) -> dict[str, Any]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}


def _mask(mask: Tensor | None) -> tuple[Tensor, int, int] | None:
    # Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, so this one always is a multiple.
    return None if mask is None else (mask, mask.stride(0) * 16, mask.stride(1))


def _plan(mask: Tensor | None, tile: int) -> Tensor | None:
    """Sort the mask's tiles, unless there are too few to be worth a launch."""
    if mask is None or mask.shape[1] <= 2 * tile:
        return None
    batch, length = mask.shape
    plan = mask.new_empty((batch, PLAN_FIELDS.value, ceil_div(length, tile) + 1), dtype=torch.int32)
    plan_kernel[(batch,)](_mask(mask), plan, length, tile, _PLAN_TOKENS // tile, num_warps=8, enable_fp_fusion=False)
    return plan


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    if out.numel() == 0 or k.shape[1] == 0:
        out.zero_()
        lse.fill_(-torch.inf)
        return
    problem = _describe(q, k, causal, scale)
    row = _tuning.select_forward(_shape(problem, q, k, v))
    wave = heads_per_wave(k, v) * problem.group
    masks = (_mask(query_mask), _mask(key_mask))
    with on_device(q.device):
        if isinstance(row, Pipeline):
            from ._kernels.by_queries_sm90 import forward_kernel_sm90

            jobs = problem.batch_heads * ceil_div(problem.queries, RESIDENT_TOKENS)
            tensors = (*_pipelines.resident_descriptors(q), *_pipelines.streamed_descriptors(row.step, k, v), view(out))
            arguments = (lse, _pipelines.new_schedule(q, jobs), *masks, _plan(key_mask, row.step), *problem, wave)
            spec = make_spec(RESIDENT_TOKENS, row.step, k, v, out)
            for setup in _pipelines.forward_setups(row, q.dtype, gated=False):
                forward_kernel_sm90[_pipelines.grid(q, jobs)](*tensors, *arguments, spec, setup, **LAUNCH_OPTIONS)
        else:
            forward_kernel[(problem.batch_heads * ceil_div(problem.queries, row.queries),)](
                *map(view, (q, k, v, out)),
                *descriptors(row.tma, row.keys, k, v),
                lse,
                *masks,
                _plan(key_mask, row.keys),
                *problem,
                wave,
                make_spec(row.queries, row.keys, k, v, q, out),
                scale < 0,
                **_options(row),
            )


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
    problem = _describe(q, k, causal, scale)
    shape = _shape(problem, q, k, v, grad_out)
    row_length = ceil_div(problem.queries, RESIDENT_TOKENS) * RESIDENT_TOKENS
    row_terms = lse.new_empty((problem.batch_heads, ROW_FIELDS.value, row_length))
    with on_device(q.device):
        row = _tuning.select_grad_queries(shape)
        _grad_queries(row, problem, q, k, v, key_mask, out, lse, grad_out, grad_lse, row_terms, grad_q)
        row = _tuning.select_grad_keys(shape)
        _grad_keys(row, problem, q, k, v, key_mask, query_mask, grad_out, row_terms, grad_k, grad_v)


def _grad_queries(
    row: _tuning.Tiles | Pipeline,
    problem: _Problem,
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
    plan = _plan(key_mask, row.step if isinstance(row, Pipeline) else row.keys)
    wave = heads_per_wave(k, v) * problem.group
    arguments = (lse, grad_lse, row_terms, row_length, _mask(key_mask), plan, *problem, wave)
    if isinstance(row, Pipeline):
        from ._kernels.by_queries_sm90 import grad_queries_kernel_sm90

        grad_queries_kernel_sm90[_pipelines.grid(q, problem.batch_heads * row_length // RESIDENT_TOKENS)](
            *_pipelines.resident_descriptors(q, grad_out),
            *_pipelines.streamed_descriptors(row.step, k, v),
            *map(view, (out, grad_q)),
            _pipelines.new_schedule(q),
            *arguments,
            make_spec(RESIDENT_TOKENS, row.step, k, v, out, grad_q),
            Setup(*row, gated=False),
            **LAUNCH_OPTIONS,
        )
    else:
        grad_queries_kernel[(problem.batch_heads * row_length // row.queries,)](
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
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    grad_out: Tensor,
    row_terms: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    batch_key_heads = problem.batch_heads // problem.group
    plan = _plan(query_mask, row.step if isinstance(row, Pipeline) else row.queries)
    wave = ceil_div(heads_per_wave(q, grad_out), problem.group)
    arguments = (row_terms, row_terms.shape[2], _mask(key_mask), _mask(query_mask), plan, *problem, wave)
    if isinstance(row, Pipeline):
        from ._kernels.by_keys_sm90 import grad_keys_kernel_sm90

        grad_keys_kernel_sm90[_pipelines.grid(q, batch_key_heads * ceil_div(problem.keys, RESIDENT_TOKENS))](
            *_pipelines.resident_descriptors(k, v),
            *_pipelines.streamed_descriptors(row.step, q, grad_out),
            *map(view, (grad_k, grad_v)),
            _pipelines.new_schedule(q),
            *arguments,
            make_spec(row.step, RESIDENT_TOKENS, grad_k, grad_v),
            Setup(*row, gated=False),
            **LAUNCH_OPTIONS,
        )
    else:
        grad_keys_kernel[(batch_key_heads * ceil_div(problem.keys, row.keys),)](
            *map(view, (q, k, v, grad_out, grad_k, grad_v)),
            *descriptors(row.tma, row.queries, q, grad_out),
            *arguments,
            make_spec(row.queries, row.keys, k, v, q, grad_out, grad_k, grad_v),
            **_options(row),
        )
