"""The launches of both passes."""

import functools
import math
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.gluon import has_gluon
from .._common.interpreter import check_interpreter, is_interpreted
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import ceil_div, next_power_of_two, round_up
from . import tuning
from .inputs import Inputs, mask_of_rows
from .kernels import pack_bias
from .kernels.empty_rows import empty_rows_kernel
from .kernels.pack_mask import pack_mask_kernel
from .kernels.tiles import Config, View
from .ops import PADDING

_RING_BYTES = 192 << 10
_FIRST_REGISTERS = 96
"""What each of a Hopper kernel's 640 threads has until its warpgroups share them out."""


def forward(recorder: Recorder, *arguments: Any) -> None:
    """Takes the fields of `Inputs`, the two results and the options."""
    *tensors, out, statistics, options = arguments
    inputs = Inputs(*tensors)
    check_interpreter("pair_bias_attention", out.dtype)
    if out.numel() == 0 or inputs.k.numel() == 0:
        recorder.run(Tensor.zero_, out)
        recorder.run(Tensor.zero_, statistics)
        return
    inputs, (out, statistics) = _arrange(inputs, out, statistics)
    for *own, own_out, own_statistics in _batches([*inputs, out, statistics]):
        batch = _Batch(recorder, Inputs(*own), options.scale)
        batch.launch("attend", [own_out], own_statistics, batch.pack_bias())
        batch.fill_empty_rows(own[2], own_out)


def backward(recorder: Recorder, *arguments: Any) -> None:
    """Takes the fields of `Inputs`, and then what is named here."""
    *tensors, out, statistics, grad_out, grad_q, grad_k, grad_v, grad_bias, options = arguments
    inputs = Inputs(*tensors)
    check_interpreter("pair_bias_attention", out.dtype)
    if out.numel() == 0 or inputs.k.numel() == 0:
        for gradient in (grad_q, grad_k, grad_v, grad_bias):
            recorder.run(Tensor.zero_, gradient)
        return
    # The gradient of `out.sum()` has strides of 0, and a saved-tensor hook may change the statistics' layout.
    grad_out = grad_out if grad_out.stride(-1) == 1 else recorder.contiguous(grad_out)
    others = grad_out, out, grad_q, grad_k, grad_v, recorder.contiguous(statistics)
    inputs, (*arranged, grad_bias) = _arrange(inputs, *others, grad_bias)
    sums = _empty_sums(recorder, inputs) if options.with_grad_bias else None
    for *own, grads, outs, dq, dk, dv, own_statistics, own_sums in _batches([*inputs, *arranged, sums]):
        batch = _Batch(recorder, Inputs(*own), options.scale)
        of_queries = own_statistics, recorder.empty(own_statistics[..., 0, :].shape, torch.float32)
        bias = batch.pack_bias()
        batch.launch("grad_q", [grads, outs, dq], *of_queries, bias)
        batch.launch("grad_kv", [grads, dk, dv], *of_queries, batch.pack_bias(transposed=True))
        batch.fill_empty_rows(grads, dv)
        if own_sums is not None:
            batch.launch("grad_bias", [grads], own_sums, own_sums.shape[1], *of_queries, bias)
    if sums is not None:
        recorder.run(_add_up, grad_bias, sums)


def _add_up(grad_bias: Tensor, sums: Tensor) -> None:
    """The splits lie on the axis of the rows, which the bias is broadcast over."""
    grad_bias.copy_(sums.sum_to_size(grad_bias.shape))


def _empty_sums(recorder: Recorder, inputs: Inputs) -> Tensor:
    *leading, rows, heads, queries, _ = inputs.q.shape
    keys, tiles = inputs.k.shape[-2], tuning.select_grad_bias(tuning.Problem(inputs.q.dtype, _width(inputs.q), False))
    programs = math.prod(leading) * heads * ceil_div(queries, tiles.block_queries) * ceil_div(keys, tiles.block_keys)
    wanted = ceil_div(recorder.device.multiprocessors * tuning.GRAD_BIAS_PROGRAMS, programs)
    splits = min(wanted, ceil_div(rows, tuning.FEWEST_GRAD_BIAS_ROWS))
    return recorder.empty((*leading, splits, heads, queries, keys), torch.float32)


def _arrange(inputs: Inputs, *others: Tensor) -> tuple[Inputs, list[Any]]:
    """Views in which the biases and the mask are broadcast.

    If there is one row, a leading axis that shares the pair bias takes its place, as diffusion samples do. Otherwise
    the bias would be packed for each sample.
    """
    q, k, v, pair_bias, mask_bias, mask = inputs
    mask = None if mask is None else mask_of_rows(mask, q)
    if q.ndim > 4 and q.shape[-4] == 1 and (pair_bias is None or math.prod(pair_bias.shape[-5:-4]) == 1):
        fewer: list[Any] = [x if x is None or x.ndim < 4 else x.squeeze(-4) for x in (*inputs[:5], mask, *others)]
        return _arrange(Inputs._make(fewer[:6]), *fewer[6:])
    (*leading, rows, heads, queries, _), keys = q.shape, k.shape[-2]
    pair_bias = None if pair_bias is None else pair_bias.expand(*leading, 1, heads, queries, keys)
    masks = [x if x is None else x.expand(*leading, rows, 1, 1, keys) for x in (mask_bias, mask)]
    return Inputs(q, k, v, pair_bias, *masks), list(others)


def _batches(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    """Views with one leading axis. Leading axes that cannot merge without a copy take launches of their own."""
    try:
        merged = [x if x is None else x.view(-1, *x.shape[-4:]) for x in tensors]
    except (RuntimeError, ValueError):
        for index in range(tensors[0].shape[0]):
            yield from _batches([x if x is None else x[index] for x in tensors])
    else:
        yield merged


def _width(q: Tensor) -> int:
    return max(next_power_of_two(q.shape[-1]), 16)


@functools.cache
def _find_kernel(name: str, suffix: str = "") -> Any:
    """Gluon is imported only if it is used."""
    return pkgutil.resolve_name(f"{__package__}.kernels.{name}{suffix}:{name}_kernel{suffix}")


def _used_strides(tensor: Tensor) -> list[int]:
    """The stride of an axis of size 1 is arbitrary, and must not spoil the alignment or select another variant."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


class _Batch:
    """Inputs that have one leading axis, with their masks packed."""

    def __init__(self, recorder: Recorder, inputs: Inputs, scale: float) -> None:
        self._recorder, self._inputs, self._scale = recorder, inputs, float(scale)
        (batch, rows, *_), keys = inputs.q.shape, inputs.k.shape[3]
        self._masks = recorder.empty((batch * rows, round_up(keys, PADDING)), torch.float32)
        self._stops = recorder.empty((batch * rows,), torch.int32)
        given = inputs.mask, inputs.mask_bias
        strides = [0 if x is None else x.stride(axis) for x in given for axis in (0, 1, 4)]
        recorder.launch(pack_mask_kernel, batch * rows, *given, self._masks, self._stops, *strides, rows, keys)

    def pack_bias(self, *, transposed: bool = False) -> Tensor | None:
        if self._inputs.pair_bias is None:
            return None
        bias = self._inputs.pair_bias[:, 0].mT if transposed else self._inputs.pair_bias[:, 0]
        shape = (*bias.shape[:2], *[round_up(size, PADDING) for size in bias.shape[2:]])
        packed = self._recorder.empty(shape, bias.dtype if bias.itemsize == 2 else torch.float32)
        programs = packed.numel() // pack_bias.BLOCK.value**2
        self._recorder.launch(pack_bias.pack_bias_kernel, programs, bias, packed, *bias.stride(), *bias.shape[1:])
        return packed

    def launch(self, name: str, tiled: Sequence[Tensor], *others: Any) -> None:
        """The kernel takes q, k, v and `tiled` as views, then the `others`, and then what all four have in common."""
        q, k, v = self._inputs[:3]
        (batch, rows, heads, queries, _), keys = q.shape, k.shape[3]
        views, config = self._views_and_config(q, k, v, *tiled)
        row = getattr(tuning, f"select_{name}")(
            tuning.Problem(q.dtype, config.width, self._is_pipelined(views, config))
        )
        arguments = (*views, *others, self._masks, self._stops, rows, heads, queries, keys, self._scale)
        resident = keys if name == "grad_kv" else queries
        if isinstance(row, tuning.Pipeline):
            self._launch_pipelined(name, row, arguments, config, resident, bias=others[-1])
            return
        if name == "grad_bias":
            programs = others[1] * ceil_div(queries, row.block_queries) * ceil_div(keys, row.block_keys)
        elif name == "grad_kv":
            programs = rows * ceil_div(keys, row.block_keys)
        else:  # These two also fill in the padding of what they leave for each query.
            programs = rows * round_up(queries, PADDING) // row.block_queries
        self._recorder.launch(
            _find_kernel(name),
            batch * heads * programs,
            *(*arguments, config._replace(block_queries=row.block_queries, block_keys=row.block_keys)),
            num_warps=row.warps,
            num_stages=row.stages,
        )

    def fill_empty_rows(self, source: Tensor, target: Tensor) -> None:
        if self._inputs.mask is None and self._inputs.mask_bias is None:
            return
        (batch, rows, heads, *_), keys = source.shape, self._inputs.k.shape[3]
        views, config = self._views_and_config(source, target)
        sizes = (rows, heads, source.shape[3], target.shape[3], keys)
        self._recorder.launch(empty_rows_kernel, batch * rows * heads, *views, self._stops, *sizes, config)

    def _launch_pipelined(
        self, name: str, row: tuning.Pipeline, arguments: Sequence[Any], config: Config, resident: int, bias: Tensor
    ) -> None:
        batch, rows, heads, *_ = self._inputs.q.shape
        programs = batch * heads * ceil_div(resident, PADDING)
        splits = tuning.count_row_splits(programs, ceil_div(rows, 2), self._recorder.device.multiprocessors)
        stage_bytes = PADDING * (4 * config.width + 64 * bias.itemsize)
        row = row._replace(stages=min(row.stages, _RING_BYTES // stage_bytes))
        self._recorder.launch(
            _find_kernel(name, "_sm90"),
            programs * splits,
            *(*arguments, splits, config._replace(**row._asdict())),
            num_warps=4,
            maxnreg=_FIRST_REGISTERS,
        )

    def _views_and_config(self, *tensors: Tensor) -> tuple[list[View], Config]:
        views = [View._make((x, *_used_strides(x)[:4], x.stride(4))) for x in tensors]
        alignment = math.gcd(8, *[stride for view in views for stride in view[1:5]])
        q, additive = self._inputs.q, self._inputs.mask_bias is not None
        return views, Config(64, 64, q.shape[4], _width(q), alignment, self._precision(), additive)

    def _is_pipelined(self, views: Sequence[View], config: Config) -> bool:
        """The Hopper kernels copy 16 bytes at a time."""
        (q, k, _, pair_bias), device = self._inputs[:4], self._recorder.device
        return (
            device.is_hopper
            and has_gluon()
            and q.itemsize == 2
            and pair_bias is not None
            and math.gcd(config.alignment, config.size) == 8
            and all(view.feature_stride == 1 and view.pointer.data_ptr() % ALIGNMENT == 0 for view in views)
            and q.shape[1] > 1
            and q.shape[:4].numel() * k.shape[3] >= device.multiprocessors * tuning.FEWEST_PIPELINED_LOGITS
        )

    def _precision(self) -> str:
        """A float32 number is the sum of three bf16 ones, and six of their nine products give float32's accuracy."""
        if self._inputs.q.dtype != torch.float32:
            return "ieee"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32"
        return "bf16x6" if self._recorder.device.has_bf16 and not is_interpreted() else "ieee"
