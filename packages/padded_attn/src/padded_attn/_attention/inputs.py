"""The two records that hold a call's arguments, in the order of the operators' schemas."""

from typing import Any, NamedTuple

from torch import Tensor

from .._common.dispatch import Backend


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None = None
    query_mask: Tensor | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    segment_ids: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    """Both or neither. With them, q, k, v and the results have no batch axis."""
    noise: Tensor | None = None
    """See `dropout.py`."""


class Options(NamedTuple):
    causal: bool
    scale: Any
    """A launcher gets a number. The public function may have been given `None`."""
    return_lse: bool = True
    backend: Backend = None
    heads_first: bool = False
    """Whether q, k, v and their gradients are `[B, H, S, D]`. Transposing each would cost the host an autograd node."""
    left: int | None = None
    right: int | None = None
    """The sides of the window."""
    softcap: float | None = None
    dropout_p: float = 0.0
    with_grad_bias: bool = False
    """For the backward pass."""


def is_plain(inputs: Inputs, options: Options) -> bool:
    """Whether the call has no more than masks, a causal limit and a scale."""
    return (
        inputs.sinks is None
        and inputs.bias is None
        and inputs.segment_ids is None
        and inputs.cu_seqlens_q is None
        and options.left is None
        and options.right is None
        and options.softcap is None
        and isinstance(options.dropout_p, (float, int))
        and options.dropout_p == 0
    )


def tokens_first(options: Options, *tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) if options.heads_first else x for x in tensors]


def as_batches(inputs: Inputs, options: Options, *tensors: Tensor) -> list[Tensor]:
    """Views `[B, S, H, D]` of q, k, v or their gradients. Packed sequences are a batch of one."""
    return tokens_first(options, *tensors) if inputs.cu_seqlens_q is None else [x[None] for x in tensors]
