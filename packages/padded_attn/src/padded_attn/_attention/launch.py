"""Grids and launches of the forward pass."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._common.attention import pipelines
from .._common.attention.pipelines import FORWARD_OPTIONS, RESIDENT_TOKENS, Pipeline
from .._common.attention.views import ceil_div, descriptors, heads_per_wave, make_spec, padded_width, view
from .._common.device import on_device
from .._common.launch_cache import Launch
from . import tuning
from .kernels.combine import merge_kernel
from .kernels.forward import forward_kernel
from .problem import Problem, describe, launch_options, make_plan, mask_argument, tuning_shape

Repeat: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor, Tensor], None]
"""Takes (q, k, v, key_mask, query_mask, out, lse), in the same layouts as before."""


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
) -> Repeat | None:
    """Write `out` and `lse`. A call that takes a single plain launch returns a quick way to repeat it."""
    if out.numel() == 0 or k.shape[1] == 0:
        out.zero_()
        lse.fill_(-torch.inf)
        return None
    # A lone query sees every key. The heads that share those keys can then share a tile, and read them only once.
    groups_as_queries = q.shape[1] == 1 and q.shape[2] > k.shape[2]
    if groups_as_queries:
        q, out, causal = _groups_as_queries(q, k), _groups_as_queries(out, k), False
        query_mask = None if query_mask is None else query_mask.expand(q.shape[:2])
    problem = describe(q, k, causal, scale)
    shape = tuning_shape(problem, q, k, v)
    row = tuning.select_forward(shape._replace(can_pipeline=False) if groups_as_queries else shape)
    with on_device(q.device):
        if isinstance(row, Pipeline):
            _pipelined(row, problem, q, k, v, key_mask, query_mask, out, lse)
            return None
        splits = tuning.count_splits(shape, problem.batch_heads)
        if splits == 1:
            return _portable(row, problem, q, k, v, key_mask, query_mask, out, lse, None, 1, groups_as_queries)
        peaks, weights = (lse.new_empty((lse.shape[0] * splits, *lse.shape[1:])) for _ in range(2))
        part_out = lse.new_empty((*peaks.shape, v.shape[3]))
        parts = _groups_as_queries(part_out, k) if groups_as_queries else part_out
        _portable(row, problem, q, k, v, key_mask, query_mask, parts, peaks, weights, splits, groups_as_queries)
        sizes = (lse.shape[1] * lse.shape[2], splits, v.shape[3], padded_width(v.shape[3]), tuning.MOST_SPLITS)
        merge_kernel[(lse.numel(),)](part_out, peaks, weights, out, lse, *sizes, enable_fp_fusion=True)
        return None


def _groups_as_queries(x: Tensor, k: Tensor) -> Tensor:
    return x[:, 0].unflatten(1, (k.shape[2], -1)).transpose(1, 2)


def _pipelined(
    row: Pipeline,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    from .kernels.forward_sm90 import forward_kernel_sm90

    jobs = problem.batch_heads * ceil_div(problem.queries, RESIDENT_TOKENS)
    arguments = (
        *pipelines.resident_descriptors(q),
        *pipelines.streamed_descriptors(row.step, k, v),
        view(out),
        lse,
        pipelines.new_schedule(q, jobs),
        mask_argument(query_mask),
        mask_argument(key_mask),
        make_plan(key_mask, row.step),
        *problem,
        heads_per_wave(k, v) * problem.group,
        make_spec(RESIDENT_TOKENS, row.step, k, v, out),
    )
    for setup in pipelines.forward_setups(row, q.dtype, gated=False):
        forward_kernel_sm90[pipelines.grid(q, jobs)](*arguments, setup, **FORWARD_OPTIONS)


def _portable(
    row: tuning.Tiles,
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    split_weights: Tensor | None,
    splits: int,
    groups_as_queries: bool,
) -> Repeat | None:
    programs = problem.batch_heads * ceil_div(problem.queries, row.queries) * splits
    launch = Launch(forward_kernel, programs, q.device, **launch_options(row, fuses=False))
    q_strides, k_strides, v_strides, out_strides = (view(x)[1] for x in (q, k, v, out))
    k_descriptor, v_descriptor = descriptors(row.tma and problem.keys > 2 * row.keys, row.keys, k, v)
    plan, spec = make_plan(key_mask, row.keys), make_spec(row.queries, row.keys, k, v, q, out)
    wave = heads_per_wave(k, v) * problem.group
    constants: tuple[Any, ...] = (plan, *problem, wave, splits, spec, groups_as_queries)

    def repeat(
        q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, out: Tensor, lse: Tensor
    ) -> None:
        views = ((q, q_strides), (k, k_strides), (v, v_strides), (out, out_strides))
        masks = (mask_argument(query_mask), mask_argument(key_mask))
        launch(*views, k_descriptor, v_descriptor, lse, split_weights, *masks, *constants)

    repeat(q, k, v, key_mask, query_mask, out, lse)
    # Whether float32 may use TF32 can change between calls.
    repeatable = plan is None and k_descriptor is None and not groups_as_queries and q.dtype != torch.float32
    return repeat if repeatable else None
