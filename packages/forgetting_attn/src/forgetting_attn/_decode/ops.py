"""Connects the decoding launcher to `torch.compile`. Triton is imported at the first launch."""

import torch
from torch import Tensor

from .._common.dispatch import OP_NAMESPACE, is_traced
from .._common.interpreter import check_interpreter


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
) -> Tensor:
    if is_traced(q, k, v, g, cache_seqlens, seq_start):
        return _decode_op(q.detach(), k.detach(), v.detach(), g.detach(), cache_seqlens, seq_start, scale, window_size)
    return _decode(q, k, v, g, cache_seqlens, seq_start, scale, window_size)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
) -> Tensor:
    from . import launch

    check_interpreter("forgetting_attn_decode", q.dtype)
    return launch.decode(q, k, v, g, cache_seqlens, seq_start, float(scale), window_size)


_decode_op = torch.library.custom_op(f"{OP_NAMESPACE}::decode", _decode, mutates_args=())
_decode_op.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])))
