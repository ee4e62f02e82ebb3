"""The launches for inputs that have one leading axis."""

import functools
import math
import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.interpreter import is_interpreted
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import ceil_div, round_up
from .._common.strides import used_strides
from . import tuning
from .inputs import Inputs
from .kernels import pack_bias
from .kernels.empty_rows import empty_rows_kernel
from .kernels.pack_mask import pack_mask_kernel
from .kernels.tiles import Config, View
from .ops import PADDING

_TILE = PADDING // 2
_RING_BYTES = 192 << 10
_FIRST_REGISTERS = 96
"""What each of a Hopper kernel's 640 threads has until its warpgroups share them out."""


class Kernel(NamedTuple):
    name: str
    by_tma: tuple[int, ...]
    """Which of its tiled arguments the Hopper version takes as descriptors."""


_ATTEND, _GRAD_Q = Kernel("attend", (0, 1)), Kernel("grad_q", (0, 3, 4))
_GRAD_KV, _GRAD_BIAS = Kernel("grad_kv", (0, 1, 2, 3)), Kernel("grad_bias", (0, 1, 2, 3))


def count_bias_tiles(row: tuning.Row, queries: int, keys: int) -> int:
    return ceil_div(queries, row.block_queries) * ceil_div(keys, row.block_keys)


class Batch:
    """Packs the masks, which every kernel then reads."""

    def __init__(self, recorder: Recorder, inputs: Inputs, scale: float, problem: tuning.Problem) -> None:
        self._recorder, self._inputs, self._scale, self._problem = recorder, inputs, float(scale), problem
        (batch, rows, *_), keys = inputs.q.shape, inputs.k.shape[3]
        self._masks = recorder.empty((batch * rows, round_up(keys, PADDING)), torch.float32)
        self._stops = recorder.empty((batch * rows,), torch.int32)
        given = inputs.mask, inputs.mask_bias
        strides = [0 if x is None else x.stride(axis) for x in given for axis in (0, 1, 4)]
        recorder.launch(pack_mask_kernel, batch * rows, *given, self._masks, self._stops, *strides, rows, keys)

    def forward(self, out: Tensor, statistics: Tensor) -> None:
        self._launch_for_queries(_ATTEND, tuning.select_attend(self._problem), [out], [statistics], self._pack_bias())
        self._fill_empty_rows(self._inputs.v, out)

    def backward(
        self, out: Tensor, statistics: Tensor, grad_out: Tensor, gradients: Sequence[Tensor], sums: Tensor | None
    ) -> None:
        """`gradients` are those of q, k and v. `sums` takes that of the bias, for each split of the rows."""
        (grad_q, grad_k, grad_v), queries, keys = gradients, out.shape[3], self._inputs.k.shape[3]
        of_queries = statistics, self._recorder.empty(statistics[..., 0, :].shape, torch.float32)
        bias, row = self._pack_bias(), tuning.select_grad_q(self._problem)
        self._launch_for_queries(_GRAD_Q, row, [grad_out, out, grad_q], of_queries, bias)

        row = tuning.select_grad_kv(self._problem)
        tiles = ceil_div(keys, row.block_keys)
        transposed = self._pack_bias(transposed=True)
        self._launch_for_rows(_GRAD_KV, row, tiles, [grad_out, grad_k, grad_v], of_queries, transposed)
        self._fill_empty_rows(grad_out, grad_v)

        if sums is not None:
            row, splits = tuning.select_grad_bias(self._problem), sums.shape[1]
            programs = splits * count_bias_tiles(row, queries, keys)
            self._launch(_GRAD_BIAS, row, programs, [grad_out], [sums, *of_queries], bias, splits)

    def _pack_bias(self, *, transposed: bool = False) -> Tensor | None:
        if self._inputs.pair_bias is None:
            return None
        bias = self._inputs.pair_bias[:, 0].mT if transposed else self._inputs.pair_bias[:, 0]
        shape = (*bias.shape[:2], *[round_up(size, PADDING) for size in bias.shape[2:]])
        packed = self._recorder.empty(shape, bias.dtype if bias.itemsize == 2 else torch.float32)
        programs = packed.numel() // pack_bias.BLOCK.value**2
        self._recorder.launch(pack_bias.pack_bias_kernel, programs, bias, packed, *bias.stride(), *bias.shape[1:])
        return packed

    def _fill_empty_rows(self, source: Tensor, target: Tensor) -> None:
        if self._inputs.mask is None and self._inputs.mask_bias is None:
            return
        (batch, rows, heads, *_), keys = source.shape, self._inputs.k.shape[3]
        views, config = self._views_and_config(source, target)
        sizes = (rows, heads, source.shape[3], target.shape[3], keys)
        self._recorder.launch(empty_rows_kernel, batch * rows * heads, *views, self._stops, *sizes, config)

    def _launch_for_queries(self, kernel: Kernel, row: tuning.Row, *arguments: Any) -> None:
        """These kernels also fill in the padding of what they leave for each query."""
        self._launch_for_rows(kernel, row, round_up(self._inputs.q.shape[3], PADDING) // row.block_queries, *arguments)

    def _launch_for_rows(
        self, kernel: Kernel, row: tuning.Row, tiles: int, tiled: Sequence[Tensor], others: Sequence[Tensor], bias: Any
    ) -> None:
        """A portable program takes one of the `tiles` of one row. A Hopper program takes it in a split of the rows."""
        batch, rows, heads, *_ = self._inputs.q.shape
        splits, multiprocessors = None, self._recorder.device.multiprocessors
        if isinstance(row, tuning.Pipeline):
            splits = tuning.count_row_splits(batch * heads * tiles, ceil_div(rows, 2), multiprocessors)
        self._launch(kernel, row, tiles * (splits or rows), tiled, others, bias, splits)

    def _launch(
        self,
        kernel: Kernel,
        row: tuning.Row,
        programs_per_head: int,
        tiled: Sequence[Tensor],
        others: Sequence[Tensor],
        bias: Any,
        splits: int | None,
    ) -> None:
        """The kernel takes q, k, v and `tiled` as views, then the `others`, and then what all four have in common."""
        (batch, rows, heads, queries, _), keys = self._inputs.q.shape, self._inputs.k.shape[3]
        views, config = self._views_and_config(*self._inputs[:3], *tiled)
        if isinstance(row, tuning.Pipeline):
            if not self._problem.pipelined:  # Compiling Gluon for another GPU would abort the process.
                raise ValueError(f"{row} was selected, but the Hopper kernels do not take this call")
            tile_bytes, bias_bytes = 8 * _TILE * config.width, PADDING * _TILE * bias.itemsize
            if kernel is _GRAD_BIAS:
                stages = (_RING_BYTES - 2 * bias_bytes) // tile_bytes
            else:
                stages = _RING_BYTES // (tile_bytes + bias_bytes)
            config = config._replace(**row._replace(stages=min(row.stages, stages))._asdict())
            for index in kernel.by_tma:
                views[index] = _descriptor(views[index].pointer, _TILE, config.width)
            bias = _descriptor(bias, PADDING, _TILE)
            function, options = _find_kernel(kernel.name, "_sm90"), {"num_warps": 4, "maxnreg": _FIRST_REGISTERS}
        else:
            config = config._replace(block_queries=row.block_queries, block_keys=row.block_keys)
            config = config._replace(corrects_delta=kernel is _GRAD_Q and self._problem.corrects_delta)
            function, options = _find_kernel(kernel.name), {"num_warps": row.warps, "num_stages": row.stages}
        sizes = (rows, heads, queries, keys, self._scale, *([splits] if splits else []))
        arguments = (*views, *others, bias, self._masks, self._stops, *sizes, config)
        self._recorder.launch(function, batch * heads * programs_per_head, *arguments, **options)

    def _views_and_config(self, *tensors: Tensor) -> tuple[list[Any], Config]:
        views = [View._make((x, *used_strides(x))) for x in tensors]
        alignment = math.gcd(8, *[stride for view in views for stride in view[1:5]])
        q, additive = self._inputs.q, self._inputs.mask_bias is not None
        return views, Config(64, 64, q.shape[4], self._problem.width, alignment, self._precision(), additive)

    def _precision(self) -> str:
        """A float32 number is the sum of three bf16 ones, and six of their nine products give float32's accuracy."""
        if self._inputs.q.dtype != torch.float32:
            return "ieee"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32"
        return "bf16x6" if self._recorder.device.has_bf16 and not is_interpreted() else "ieee"


def _descriptor(tensor: Tensor, rows: int, columns: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(min(columns * tensor.itemsize, 128), 8 * tensor.itemsize, rank=tensor.ndim)
    strides, block = [stride or ALIGNMENT for stride in used_strides(tensor)], [1] * (tensor.ndim - 2)
    return TensorDescriptor(tensor, list(tensor.shape), strides, [*block, rows, columns], layout)


@functools.cache
def _find_kernel(name: str, suffix: str = "") -> Any:
    """Gluon is imported only if it is used."""
    return pkgutil.resolve_name(f"{__package__}.kernels.{name}{suffix}:{name}_kernel{suffix}")
