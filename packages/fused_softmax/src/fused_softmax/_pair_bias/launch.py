"""Both passes: arranges the inputs into batches for `launch_batch.py`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.cancellation import needs_corrected_delta
from .._common.gluon import has_gluon
from .._common.interpreter import check_interpreter
from .._common.recorder import ALIGNMENT, Recorder
from .._common.sizes import padded_width
from .._common.strides import suits_tma
from . import tuning
from .inputs import Inputs, mask_of_rows
from .launch_batch import Batch, count_bias_tiles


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
    problem = _problem(recorder, inputs, [out])
    for *own, own_out, own_statistics in _batches([*inputs, out, statistics]):
        Batch(recorder, Inputs(*own), options.scale, problem).forward(own_out, own_statistics)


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
    grad_out = grad_out if grad_out.stride(-1) == 1 and all(grad_out.stride()) else recorder.contiguous(grad_out)
    others = recorder.contiguous(statistics), grad_bias, grad_out, out, grad_q, grad_k, grad_v
    inputs, (statistics, grad_bias, *tiled) = _arrange(inputs, *others)
    problem = _problem(recorder, inputs, tiled)
    sums = _empty_sums(recorder, inputs, problem) if options.with_grad_bias else None
    for *own, grads, outs, dq, dk, dv, own_statistics, own_sums in _batches([*inputs, *tiled, statistics, sums]):
        batch = Batch(recorder, Inputs(*own), options.scale, problem)
        batch.backward(outs, own_statistics, grads, (dq, dk, dv), own_sums)
    if sums is not None:
        recorder.run(_add_up, grad_bias, sums)


def _add_up(grad_bias: Tensor, sums: Tensor) -> None:
    """The splits lie on the axis of the rows, which the bias is broadcast over."""
    grad_bias.copy_(sums.sum_to_size(grad_bias.shape))


def _problem(recorder: Recorder, inputs: Inputs, tiled: Sequence[Tensor]) -> tuning.Problem:
    (q, k, v, pair_bias), device = inputs[:4], recorder.device
    pipelined = (
        device.is_hopper
        and has_gluon()
        and q.itemsize == 2
        and pair_bias is not None
        and q.shape[-4] > 1
        and q.shape[:-1].numel() * k.shape[-2] >= device.multiprocessors * tuning.FEWEST_PIPELINED_LOGITS
        and q.shape[-1] * q.itemsize % ALIGNMENT == 0
        and all(map(suits_tma, (q, k, v, *tiled)))
    )
    return tuning.Problem(q.dtype, padded_width(q.shape[-1]), pipelined, needs_corrected_delta(q.dtype, *v.shape[-2:]))


def _empty_sums(recorder: Recorder, inputs: Inputs, problem: tuning.Problem) -> Tensor:
    (*leading, rows, heads, queries, _), keys = inputs.q.shape, inputs.k.shape[-2]
    row = tuning.select_grad_bias(problem)
    programs = math.prod(leading) * heads * count_bias_tiles(row, queries, keys)
    splits = tuning.count_grad_bias_splits(row, programs, rows, recorder.device.multiprocessors)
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
