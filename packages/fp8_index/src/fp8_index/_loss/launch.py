"""The launches of the loss's two passes."""

from functools import partial
from typing import Any

from torch import Tensor

from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import padded_width
from .._sparse.launch import as_table, as_view
from .._sparse.launch_key_sums import sum_over_keys
from . import tuning
from .kernels.loss import loss_kernel
from .kernels.loss_gradients import loss_gradients_kernel
from .kernels.scores import Config


def forward(recorder: Recorder, *arguments: Any) -> None:
    *inputs, loss, statistics, _ = arguments
    if loss.numel() > 0:
        _launcher(recorder, loss_kernel, tuning.select_loss(), inputs, statistics, loss)()


def backward(recorder: Recorder, *arguments: Any) -> None:
    *inputs, statistics, grad_loss, grad_q, grad_k, grad_weights, _ = arguments
    if grad_q.numel() == 0 or grad_k.numel() == 0:
        for gradient in (grad_q, grad_k, grad_weights):
            recorder.run(Tensor.zero_, gradient)
        return
    others = recorder.contiguous(statistics), recorder.contiguous(grad_loss), grad_q, grad_weights
    launch = _launcher(recorder, loss_gradients_kernel, tuning.select_loss_gradients(), inputs, *others)
    sum_over_keys(recorder, launch, grad_k, terms=inputs[3].numel())


def _launcher(
    recorder: Recorder, kernel: Any, row: tuning.Tiles, inputs: list[Tensor], *others: Tensor
) -> partial[None]:
    q, k, weights, indices, target = inputs
    check_interpreter("indexer_loss", q.dtype)
    queries, heads, size = q.shape
    config = Config(heads, padded_width(heads), row.block_keys, size, padded_width(size))
    operands = as_view(q), as_view(k[None]), *map(as_table, (weights, indices, target))
    sizes = k.shape[0], indices.shape[1]
    options = {"num_warps": row.warps, "num_stages": row.stages}
    return partial(recorder.launch, kernel, queries, *operands, *others, *sizes, config, **options)
