"""The operators of the loss's two passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.launch_cache import Tensors
from .._common.operators import Backward, Operator, Refused

STATISTICS = 3
"""For each query: its largest score, its sum of weights, and its target's sum."""


class Options(NamedTuple):
    backend: Backend = None


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[0], dtype=torch.float32), q.new_empty((q.shape[0], STATISTICS), dtype=torch.float32)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors, outputs[1])


def _differentiate(ctx: Any, grad_loss: Tensor) -> Tensors:
    return BACKWARD((*ctx.saved_tensors, grad_loss), ctx.options)


_TENSORS = "Tensor q, Tensor k, Tensor weights, Tensor indices, Tensor target"

FORWARD = Operator(
    f"indexer_loss({_TENSORS}) -> (Tensor, Tensor)",
    function="indexer_loss",
    options=Options,
    outputs=_empty_results,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=1),
    constants=("target",),
)
BACKWARD = Operator(
    f"indexer_loss_backward({_TENSORS}, Tensor statistics, Tensor grad_loss) -> (Tensor, Tensor, Tensor)",
    function="indexer_loss",
    options=Options,
    outputs=lambda *tensors: tuple([x.new_empty(x.shape) for x in tensors[:3]]),
    launcher=f"{__package__}.launch:backward",
    gradient=Refused("second derivative"),
    constants=("target",),
)
