"""Records each pass's allocations and launches. A mask or a bias may have a lower rank than the input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from . import tuning
from .broadcasting import bias_view, mask_view
from .kernels.backward import backward_kernel
from .kernels.finish import finish_kernel
from .kernels.forward import forward_kernel
from .kernels.streamed_backward import streamed_backward_kernel
from .kernels.streamed_forward import streamed_forward_kernel
from .kernels.tiles import Extents, Operand, packed
from .ops import BackwardOptions, Options
from .partition import Axis, Partition, alignment, broadcast_strides, make_partition

# One program adds up all the terms of a column. `torch.sum` divides longer sums among several.
_MOST_FINISHED_TERMS = 1024


def forward(
    recorder: Recorder,
    input: Tensor,
    mask: Tensor | None,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    output: Tensor,
    options: Options,
) -> None:
    check_interpreter("fused_softmax", input.dtype)
    if input.numel() == 0:
        return
    mask = None if mask is None else mask_view(mask, input.ndim)
    biases = [None if bias is None else bias_view(bias, input.ndim) for bias in (first_bias, second_bias)]
    partition = _partition(recorder, (input, output, mask), biases, backward=False)
    operands = [_operand(partition, x) for x in (input, output, mask)]
    operands += [_operand(partition, bias, holdable=True) for bias in biases]
    kernel = streamed_forward_kernel if partition.streamed else forward_kernel
    _launch(recorder, kernel, partition, operands, input.itemsize, options.scale)


def forward_into(recorder: Recorder, *arguments: Any) -> None:
    """`forward`, where the output is the caller's."""
    *_, out, _options = arguments
    recorder.mark_written(out)
    forward(recorder, *arguments)


def backward(recorder: Recorder, grad_output: Tensor, output: Tensor, mask: Tensor | None, *rest: Any) -> None:
    """`rest` holds the gradients that are needed, of the input's and each bias's, and then the options."""
    options: BackwardOptions = rest[-1]
    check_interpreter("fused_softmax", options.first_dtype, options.second_dtype)
    grad_biases = list(rest[:-1])
    grad_input = grad_biases.pop(0) if options.for_input else None
    if output.numel() == 0:
        for grad_bias in grad_biases:
            recorder.run(Tensor.zero_, grad_bias)
        return

    # The forward pass made `output`, but a saved-tensor hook may hand it back in another layout.
    output = recorder.contiguous(output)
    mask = None if mask is None else mask_view(mask, output.ndim)
    grad_biases = [bias_view(x, output.ndim) for x in grad_biases]
    partition = _partition(recorder, (output, output, grad_output, mask), grad_biases, backward=True)
    walked, by_rows, others = _by_way_of_summing(partition, grad_biases)
    walk_sums = _partial_sums(recorder, output.shape, partition.walk, partition.walks, walked)
    row_sums = _partial_sums(recorder, output.shape, partition.rows, partition.row_blocks, by_rows)
    # Any other bias is summed from the logits' gradient, which at scale 1 is the input's.
    grad_logits = _with_layout(others, output.shape, output.dtype)
    if grad_logits is None and others and (grad_input is None or options.scale != 1):
        grad_logits = recorder.empty(output.shape, output.dtype)

    tensors = (
        output,
        grad_output,
        mask,
        grad_input,
        grad_logits,
        *(() if partition.streamed else (walk_sums, row_sums)),
    )
    kernel = streamed_backward_kernel if partition.streamed else backward_kernel
    _launch(recorder, kernel, partition, [_operand(partition, x) for x in tensors], output.itemsize, options.scale)
    unsummed = grad_input if grad_logits is None else grad_logits
    for terms, gradients in ((walk_sums, walked), (row_sums, by_rows), (unsummed, others)):
        for gradient in gradients:
            if terms is not None and terms is not gradient:
                finish(recorder, terms, gradient)


def finish(recorder: Recorder, terms: Tensor, totals: Tensor) -> None:
    """Sum `terms` to the shape of `totals`. Both are contiguous, and have one rank."""
    shape = totals.shape
    axes = tuple([axis for axis, size in enumerate(shape) if size != terms.shape[axis]])
    if not axes:
        recorder.run(Tensor.copy_, totals, terms)
        return
    term_count, column_count = terms.numel() // totals.numel(), math.prod(shape[axes[-1] + 1 :])
    adjacent = math.prod(shape[axes[0] : axes[-1]]) == 1
    if not adjacent or term_count > _MOST_FINISHED_TERMS or axes[-1] == terms.ndim - 1:
        recorder.run(_sum_in_float32, terms, totals, axes)
        return
    block_terms, block_columns = (4, 512) if term_count <= 16 and column_count >= 256 else (64, 32)
    programs = totals.numel() // column_count * ceil_div(column_count, block_columns)
    arguments = (terms, totals, term_count, column_count, block_terms, block_columns)
    recorder.launch(finish_kernel, programs, *arguments, enable_fp_fusion=False)


def _sum_in_float32(terms: Tensor, totals: Tensor, axes: tuple[int, ...]) -> None:
    if totals.dtype == torch.float32:
        torch.sum(terms, axes, keepdim=True, dtype=torch.float32, out=totals)
    else:
        totals.copy_(terms.sum(axes, keepdim=True, dtype=torch.float32))


def _by_way_of_summing(partition: Partition, grad_biases: list[Tensor]) -> tuple[list[Tensor], ...]:
    """Those that the kernel sums over its walk, those that it sums over a tile's rows, and the others."""
    groups: tuple[list[Tensor], ...] = [], [], []
    for gradient in grad_biases:
        strides = broadcast_strides(gradient)
        groups[0 if partition.sums_walk_for(strides) else 1 if partition.sums_rows_for(strides) else 2].append(gradient)
    return groups


def _partial_sums(
    recorder: Recorder, shape: Sequence[int], axis: Axis, count: int, gradients: list[Tensor]
) -> Tensor | None:
    """Room for partial sums of the logits' gradient: its `shape`, with `count` entries along `axis`."""
    if not gradients:
        return None
    sizes = [1 if index in axis.members else size for index, size in enumerate(shape)]
    sizes[axis.members[-1]] = count
    # Sums that are already complete need no second launch. Those that a second bias reads must stay float32.
    complete = _with_layout(gradients, sizes, gradients[0].dtype if len(gradients) == 1 else torch.float32)
    return recorder.empty(sizes, torch.float32) if complete is None else complete


def _with_layout(tensors: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    return next((x for x in tensors if x.shape == tuple(shape) and x.dtype == dtype), None)


def _partition(
    recorder: Recorder, tensors: Sequence[Any], biases: Sequence[Tensor | None], backward: bool
) -> Partition:
    """The first two `tensors` decide the shape and the alignment."""
    strides, bias_strides = ([broadcast_strides(x) for x in group if x is not None] for group in (tensors, biases))
    shape = tensors[0].shape
    vector = alignment(shape[-1], tensors[0].itemsize, *strides[:2])
    tiles = tuning.select_tiles(shape[-1], vector, backward)
    return make_partition(shape, strides, bias_strides, vector, tiles, recorder.device, backward)


def _launch(
    recorder: Recorder, kernel: Any, partition: Partition, operands: list[Operand | None], itemsize: int, scale: float
) -> None:
    tile = partition.tile
    extents = Extents(
        outer=tuple([packed(axis.size) for axis in partition.outer]),
        walk=packed(partition.walk.size),
        steps=packed(partition.steps),
        rows=packed(partition.rows.size),
        vectors=packed(partition.width // tile.vector),
    )
    held = {"BLOCK_ROWS": tile.rows, "CHUNKS": tile.chunks, "FENCE": partition.fence}
    recorder.launch(
        kernel,
        partition.programs,
        *operands,
        None if scale == 1 else scale,
        extents,
        BLOCK_COLUMNS=tile.block,
        VECTOR=tile.vector,
        PROBES=next_power_of_two(ceil_div(tile.chunks * tile.block * itemsize, 32)) if partition.prefetch else 0,
        **({"THREADS": 32 * tile.warps} if partition.streamed else held),
        num_warps=tile.warps,
        enable_fp_fusion=False,  # Eager PyTorch rounds the scaled input before it adds a bias.
    )


def _operand(partition: Partition, tensor: Tensor | None, holdable: bool = False) -> Operand | None:
    if tensor is None:
        return None
    strides, tile = broadcast_strides(tensor), partition.tile
    dense_rows = strides[-1] == 1 or partition.width == 1
    vectorised = dense_rows and all(stride % tile.vector == 0 for stride in strides[:-1])
    unit = tile.vector if vectorised else 1
    step_stride, row_stride = partition.walk.stride(strides), partition.rows.stride(strides)
    return Operand(
        pointer=tensor,
        outer_strides=tuple([packed(axis.stride(strides) // unit) for axis in partition.outer]),
        step_stride=packed(step_stride // unit),
        row_stride=packed(row_stride // unit),
        column_stride=packed(strides[-1]),
        held=tl.constexpr(holdable and step_stride == 0),
        # A lone row that is spread over the threads differently from a tile would have to pass through shared memory.
        one_row=tl.constexpr(row_stride == 0 and partition.rows.size > 1 and vectorised and tile.spans_threads),
        dense_rows=tl.constexpr(dense_rows),
        unit=tl.constexpr(unit),
    )
