"""The launches of sparse attention's two passes, and of its target for the indexer."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.early_start import launch_early
from .._common.attention.splits import STATISTICS, Partials
from .._common.cancellation import needs_corrected_delta
from .._common.gluon import has_gluon
from .._common.interpreter import check_interpreter
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import ceil_div, padded_width
from . import tuning
from .cache_format import LATENT_SIZE, ROTARY_SIZE
from .kernels.combine import combine_kernel
from .kernels.deltas import deltas_kernel
from .kernels.operands import Config, Table, View
from .kernels.target import target_kernel
from .launch_key_sums import sum_over_keys
from .ops import Options, TargetOptions

_FIRST_REGISTERS = 128
"""What each of a Hopper kernel's 512 threads has until its warpgroups share them out."""
_COMBINED_ELEMENTS = 4096
_SORTED_ROWS = 4096


class _Call(NamedTuple):
    """What every kernel takes."""

    operands: tuple[View, View, Table]
    sizes: tuple[int, int]
    """The pool's rows, and the keys that each query picks."""
    problem: tuning.Problem
    config: Config

    def tiled(self, row: tuning.Tiles | tuning.Pipeline) -> tuple[Config, int]:
        """The kernel's configuration, and the blocks of heads of all queries."""
        config = self.config._replace(**{name: x for name, x in row._asdict().items() if name in Config._fields})
        if isinstance(row, tuning.Tiles):
            config = config._replace(block_heads=min(row.block_heads, padded_width(config.heads)))
        return config, self.operands[0].pointer.shape[0] * ceil_div(config.heads, config.block_heads)


def forward(
    recorder: Recorder,
    q: Tensor,
    kv: Tensor,
    sinks: Tensor | None,
    indices: Tensor,
    out: Tensor,
    lse: Tensor,
    options: Options,
) -> None:
    if out.numel() == 0:
        return
    call = _describe(recorder, "sparse_attention", q, kv, indices, options.value_size)
    row = tuning.select_forward(call.problem)
    config, blocks = call.tiled(row)
    programs, tiles = recorder.device.multiprocessors * row.programs, max(ceil_div(indices.shape[1], row.block_keys), 1)
    most = max(min(programs // blocks, indices.shape[1] // tuning.SHORTEST_SPLIT), 1)
    splits, partials = ceil_div(tiles, ceil_div(tiles, most)), Partials(lse, lse)
    if splits > 1:
        sizes = config.value_width, STATISTICS.value
        partials = Partials(*[recorder.empty((lse.numel() * splits, size), torch.float32) for size in sizes])
    sinks = None if sinks is None else recorder.contiguous(sinks)
    arguments = (*call.operands, sinks, out, lse, partials, *call.sizes, splits, float(options.scale))
    launch = partial(launch_early, recorder, enable_fp_fusion=False)  # `softmax.py` says why.
    _launcher(launch, "forward", call, row, arguments, splits)()
    if splits > 1:
        block_splits = 4 if splits <= 8 else 32
        features = min(_COMBINED_ELEMENTS // block_splits, config.value_width)
        grid = lse.numel(), config.value_width // features
        launch(combine_kernel, grid, partials, out, lse, splits, block_splits, features, call.config)


def backward(recorder: Recorder, q: Tensor, kv: Tensor, sinks: Tensor | None, indices: Tensor, *others: Any) -> None:
    out, lse, grad_out, grad_lse, grad_q, grad_kv, grad_sinks, options = others
    if out.numel() == 0:
        for gradient in (grad_kv, grad_sinks):
            recorder.run(Tensor.zero_, gradient)
        return
    # The gradient of `out.sum()` has strides of 0, and a saved-tensor hook may change a layout.
    grads, lse = as_view(recorder.contiguous(grad_out)), recorder.contiguous(lse)
    if 4 * grad_kv.numel() > tuning.MOST_UNSORTED_BYTES and indices.numel() > grad_kv.shape[:-1].numel():
        given, indices = indices, recorder.empty(indices.shape, indices.dtype)
        recorder.run(_sort, indices, given)
    call = _describe(recorder, "sparse_attention", q, kv, indices, options.value_size, grads)
    sinks = None if sinks is None else recorder.contiguous(sinks)
    deltas, of_sinks = (None if x is None else recorder.empty(lse.shape, torch.float32) for x in (lse, sinks))
    config, blocks = call.tiled(tuning.BACKWARD)
    corrected = needs_corrected_delta(q.dtype, min(call.sizes), options.value_size)
    recorder.launch(
        deltas_kernel,
        blocks,
        *(as_view(out), grads, lse, recorder.contiguous(grad_lse), sinks, deltas, of_sinks),
        *(call.operands if corrected else None, *call.sizes, float(options.scale), config),
        **_warps_and_stages(tuning.BACKWARD),
    )
    if of_sinks is not None:
        recorder.run(_add_up, grad_sinks, of_sinks)
    arguments = (*call.operands, grads, lse, deltas, *call.sizes, float(options.scale))
    _launcher(recorder.launch, "grad_q", call, tuning.select_grad_q(call.problem), arguments)(grad_q)
    row = tuning.select_grad_kv(call.problem)
    launch = _launcher(recorder.launch, "grad_kv", call, row, arguments)
    sum_over_keys(recorder, launch, grad_kv, terms=call.tiled(row)[1] * indices.shape[1])


def target(
    recorder: Recorder, q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor, result: Tensor, options: TargetOptions
) -> None:
    if result.numel() == 0:
        return
    call = _describe(
        recorder, "attention_target", q, kv, indices, LATENT_SIZE if kv.dtype == torch.uint8 else q.shape[2]
    )
    row = tuning.select_target(call.problem)
    recorder.launch(
        target_kernel,
        q.shape[0] * ceil_div(indices.shape[1], row.block_keys),
        *(*call.operands, recorder.contiguous(lse), result, *call.sizes, float(options.scale), call.tiled(row)[0]),
        **_warps_and_stages(row),
    )


def _warps_and_stages(row: tuning.Tiles) -> dict[str, int]:
    return {"num_warps": row.warps, "num_stages": row.stages}


def as_table(tensor: Tensor) -> Table:
    return Table._make((tensor, *tensor.stride()))


def _launcher(
    launch: Callable[..., None],
    name: str,
    call: _Call,
    row: tuning.Tiles | tuning.Pipeline,
    arguments: tuple[Any, ...],
    splits: int = 1,
) -> Callable[..., None]:
    """It takes the kernel's arguments after its configuration. Gluon is imported only if it is used."""
    if isinstance(row, tuning.Pipeline) and not call.problem.can_pipeline:  # Gluon could abort the process.
        raise ValueError(f"{row} was selected, but the Hopper kernels cannot run this call")
    config, blocks = call.tiled(row)
    jobs, suffix = blocks * splits, "_sm90" if isinstance(row, tuning.Pipeline) else ""
    kernel = pkgutil.resolve_name(f"{__package__}.kernels.{name}{suffix}:{name}_kernel{suffix}")
    if isinstance(row, tuning.Tiles):
        return partial(launch, kernel, jobs, *arguments, config, **_warps_and_stages(row))
    programs = min(jobs, call.problem.device.multiprocessors)
    return partial(launch, kernel, programs, *arguments, jobs, config, num_warps=4, maxnreg=_FIRST_REGISTERS)


def _sort(result: Tensor, indices: Tensor) -> None:
    """A few rows at a time, since `sort` also makes a permutation in int64."""
    for target, source in zip(result.split(_SORTED_ROWS), indices.split(_SORTED_ROWS), strict=True):
        target.copy_(source.sort(1).values)


def _add_up(result: Tensor, parts: Tensor) -> None:
    result.copy_(parts.sum(0))


def as_view(tensor: Tensor) -> View:
    """The stride of an axis of size 1 is arbitrary, and must not spoil the alignment."""
    outer, inner = (tensor.stride(axis) * (tensor.shape[axis] > 1) for axis in (0, 1))
    return View._make((tensor, outer, inner, tensor.stride(2)))


def _is_aligned(view: View, to_bytes: int) -> bool:
    offsets = view.pointer.data_ptr(), *[stride * view.pointer.itemsize for stride in view[1:3]]
    return view.feature_stride == 1 and all(offset % to_bytes == 0 for offset in offsets)


def _as_pool(kv: Tensor) -> Tensor:
    """`[pages, P, W]`, with one page unless there are gaps."""
    pool = kv[None] if kv.ndim == 2 else kv.flatten(2)
    if pool.dtype == torch.uint8 and not _is_aligned(as_view(pool), torch.float32.itemsize):
        raise ValueError(
            f"kv must have contiguous FP8 rows that start at multiples of 4 bytes, got strides {list(kv.stride())}"
        )
    if pool.shape[1] == 1 or pool.stride(0) == pool.shape[1] * pool.stride(1):
        return pool.flatten(0, 1)[None]
    return pool


def _describe(
    recorder: Recorder, name: str, q: Tensor, kv: Tensor, indices: Tensor, value_size: int, *others: View
) -> _Call:
    fp8, device, rest_size = kv.dtype == torch.uint8, recorder.device, q.shape[2] - value_size
    check_interpreter(name, q.dtype, torch.float8_e4m3fn if fp8 else None)
    pool = _as_pool(kv)
    views = as_view(q), as_view(pool)
    can_pipeline = (
        device.is_hopper
        and has_gluon()
        and value_size == LATENT_SIZE
        and rest_size in (0, ROTARY_SIZE)
        # Triton knows a stride's alignment only if it is a multiple of 16 elements.
        and all(
            _is_aligned(view, ALIGNMENT) and view.outer_stride % 16 == view.inner_stride % 16 == 0
            for view in (*views, *others)
        )
    )
    config = Config(
        *(q.shape[1], 0, 0, value_size, padded_width(value_size), rest_size, padded_width(rest_size)),
        page_size=pool.shape[1] if pool.shape[0] > 1 else 0,
        has_fp8=device.has_fp8,
    )
    problem = tuning.Problem(device, q.shape[1], fp8, can_pipeline)
    return _Call((*views, as_table(indices)), (pool.shape[:2].numel(), indices.shape[1]), problem, config)
