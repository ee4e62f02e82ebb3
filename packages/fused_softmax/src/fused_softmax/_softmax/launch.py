"""Allocation and launch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.device import device_info, on_device
from .._common.launch_cache import Launch
from . import tuning
from .kernels.backward import backward_kernel, streamed_backward_kernel
from .kernels.finish import finish_kernel
from .kernels.forward import forward_kernel, streamed_forward_kernel
from .kernels.tiles import Extents, Operand, packed
from .partition import Axis, Plan, Strides, alignment, broadcast_strides, make_plan

# One program adds up all the terms of a column. `torch.sum` divides longer sums among several.
_MOST_FINISHED_TERMS = 1024


def forward(
    input: Tensor, mask: Tensor | None, first_bias: Tensor | None, second_bias: Tensor | None, scale: float, out: Tensor
) -> Callable[..., None] | None:
    """Write the softmax into `out`. The mask and the biases have the input's rank.

    Returns a quick way to repeat the launch, which takes (input, out, mask, first_bias, second_bias).
    """
    if input.numel() == 0:
        return None
    biases = tuple([_strides(bias) for bias in (first_bias, second_bias) if bias is not None])
    plan = _plan_for(input, out, (mask,), biases, backward=False)
    kernel = streamed_forward_kernel if plan.streamed else forward_kernel
    operands = [_operand(plan, tensor) for tensor in (input, out, mask)]
    operands += [_operand(plan, bias, holdable=True) for bias in (first_bias, second_bias)]
    return _launch(kernel, plan, input, operands, scale)


def backward(
    grad_output: Tensor,
    output: Tensor,
    mask: Tensor | None,
    scale: float,
    for_input: bool,
    biases: list[tuple[tuple[int, ...], torch.dtype]],
) -> list[Tensor]:
    """The input's gradient if `for_input`, then the gradient of a bias of each given shape and dtype."""
    grad_input = output.new_empty(output.shape) if for_input else None
    gradients = [] if grad_input is None else [grad_input]
    if output.numel() == 0:
        return gradients + [output.new_zeros(shape, dtype=dtype) for shape, dtype in biases]

    # The forward pass made `output`, but a saved-tensor hook may hand it back in another layout.
    output = output.contiguous()
    bias_strides = tuple([broadcast_strides(shape) for shape, _ in biases])
    plan = _plan_for(output, output, (grad_output, mask), bias_strides, backward=True)
    walked = [index for index, strides in enumerate(bias_strides) if plan.sums_walk_for(strides)]
    by_rows = [index for index, strides in enumerate(bias_strides) if plan.sums_rows_for(strides)]
    walk_sums = _empty_sums(output, plan.walk, plan.walks, [biases[index] for index in walked])
    row_sums = _empty_sums(output, plan.rows, plan.row_blocks, [biases[index] for index in by_rows])
    # Any other bias is summed from the logits' gradient, which at scale 1 is the input's.
    needs_grad_logits = len(walked) + len(by_rows) < len(biases) and (grad_input is None or scale != 1)
    grad_logits = torch.empty_like(output) if needs_grad_logits else None

    operands = [_operand(plan, tensor) for tensor in (output, grad_output, mask, grad_input, grad_logits)]
    if plan.streamed:
        _launch(streamed_backward_kernel, plan, output, operands, scale)
    else:
        operands += [_operand(plan, walk_sums), _operand(plan, row_sums)]
        _launch(backward_kernel, plan, output, operands, scale)

    unsummed = grad_logits if needs_grad_logits else grad_input
    for index, (shape, dtype) in enumerate(biases):
        terms = walk_sums if index in walked else row_sums if index in by_rows else unsummed
        assert terms is not None
        gradients.append(_summed_to(terms, shape, dtype, taken=gradients))
    return gradients


def _plan_for(
    source: Tensor, target: Tensor, others: tuple[Tensor | None, ...], biases: tuple[Strides, ...], backward: bool
) -> Plan:
    tensors = tuple([_strides(tensor) for tensor in (source, target, *others) if tensor is not None])
    device, width = device_info(source.device), source.shape[-1]
    vector = alignment(width, source.itemsize, *tensors[:2])
    tiles = tuning.select_tiles(width, vector, backward)
    return make_plan(source.shape, tensors, biases, vector, tiles, device, backward)


def _launch(
    kernel: Any, plan: Plan, source: Tensor, operands: list[Operand | None], scale: float
) -> Callable[..., None]:
    """Returns a quick way to repeat the launch, which takes a tensor or `None` in each operand's place and layout."""
    programs, extents, constants = _launch_arguments(plan, source.itemsize)
    # Eager PyTorch rounds the scaled input before it adds a bias.
    launch = Launch(kernel, programs, source.device, num_warps=plan.tile.warps, enable_fp_fusion=False)
    others = (None if scale == 1 else scale, extents, *[constants[name] for name in kernel.arg_names if name.isupper()])
    launch(*operands, *others)
    layouts = [() if operand is None else operand[1:] for operand in operands]

    def repeat(*tensors: Tensor | None) -> None:
        launch(
            *[None if x is None else Operand(x, *layout) for x, layout in zip(tensors, layouts, strict=True)], *others
        )

    return repeat


@functools.lru_cache(maxsize=1024)
def _launch_arguments(plan: Plan, itemsize: int) -> tuple[int, Extents, dict[str, int]]:
    tile = plan.tile
    sizes = (plan.walk.size, plan.steps, plan.rows.size, plan.width // tile.vector)
    extents = Extents(tuple([packed(axis.size) for axis in plan.outer]), *map(packed, sizes))
    sectors = -(-tile.chunks * tile.block * itemsize // 32)
    constants = {
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.block,
        "CHUNKS": tile.chunks,
        "VECTOR": tile.vector,
        "THREADS": 32 * tile.warps,
        "PROBES": triton.next_power_of_2(sectors) if plan.prefetch else 0,
        "FENCE": plan.fence,
    }
    return plan.programs, extents, constants


def _strides(tensor: Tensor) -> Strides:
    return _cached_strides(tensor.shape, tensor.stride())


_cached_strides = functools.lru_cache(maxsize=1024)(broadcast_strides)


def _operand(plan: Plan, tensor: Tensor | None, holdable: bool = False) -> Operand | None:
    return None if tensor is None else Operand(tensor, *_addressing(plan, _strides(tensor), holdable))


@functools.lru_cache(maxsize=4096)
def _addressing(plan: Plan, strides: Strides, holdable: bool) -> tuple[Any, ...]:
    """The fields of an `Operand` that follow its pointer."""
    dense_rows = strides[-1] == 1 or plan.width == 1
    vectorised = dense_rows and all(stride % plan.tile.vector == 0 for stride in strides[:-1])
    unit = plan.tile.vector if vectorised else 1
    step_stride, row_stride = plan.walk.stride(strides), plan.rows.stride(strides)
    # A lone row that is spread over the threads differently from a tile would have to pass through shared memory.
    one_row = row_stride == 0 and plan.rows.size > 1 and vectorised and plan.tile.spans_threads
    return (
        tuple([packed(axis.stride(strides) // unit) for axis in plan.outer]),
        packed(step_stride // unit),
        packed(row_stride // unit),
        packed(strides[-1]),
        *map(tl.constexpr, (holdable and step_stride == 0, one_row, dense_rows, unit)),
    )


def _empty_sums(
    output: Tensor, axis: Axis, count: int, biases: list[tuple[tuple[int, ...], torch.dtype]]
) -> Tensor | None:
    """Room for partial sums of the logits' gradient: the output's shape, with `count` entries along `axis`."""
    if not biases:
        return None
    shape = [1 if index in axis.members else size for index, size in enumerate(output.shape)]
    shape[axis.members[-1]] = count
    # Sums that are already complete are stored in the bias's dtype, and need no second launch.
    complete = len(biases) == 1 and list(biases[0][0]) == shape
    return output.new_empty(shape, dtype=biases[0][1] if complete else torch.float32)


def _summed_to(terms: Tensor, shape: tuple[int, ...], dtype: torch.dtype, taken: list[Tensor]) -> Tensor:
    """Finish a bias's gradient. It never shares memory with one of the gradients in `taken`."""
    axes = [axis for axis, size in enumerate(shape) if size != terms.shape[axis]]
    if not axes:
        return terms.to(dtype, copy=any(terms is gradient for gradient in taken))
    term_count, column_count = terms.numel() // math.prod(shape), math.prod(shape[axes[-1] + 1 :])
    adjacent = math.prod(shape[axes[0] : axes[-1]]) == 1
    if not adjacent or term_count > _MOST_FINISHED_TERMS or axes[-1] == terms.ndim - 1:
        return terms.sum(axes, keepdim=True, dtype=torch.float32).to(dtype)

    totals = terms.new_empty(shape, dtype=dtype)
    block_terms, block_columns = (4, 512) if term_count <= 16 and column_count >= 256 else (64, 32)
    programs = totals.numel() // column_count * -(-column_count // block_columns)
    with on_device(terms.device):
        finish_kernel[(programs,)](
            terms, totals, term_count, column_count, block_terms, block_columns, enable_fp_fusion=False
        )
    return totals
