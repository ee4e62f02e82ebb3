"""Refusals of `indexer_loss`, and their messages."""

from torch import Tensor

from .._common.arguments import FLOATS, INDICES, check_shape, check_tensor
from .._sparse.checks import HALVES

_MOST_HEADS = 128
_LARGEST_HEAD_SIZE = 128


def check_loss(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor) -> None:
    check_tensor("q", q, FLOATS)
    check_shape("q", q, "M, H, D", (None, None, None))
    queries, heads, size = q.shape
    check_tensor("k", k, (q.dtype,), q.device)
    check_shape("k", k, "N, D", (None, size))
    check_tensor("weights", weights, FLOATS, q.device)
    check_shape("weights", weights, "M, H", (queries, heads))
    check_tensor("indices", indices, INDICES, q.device)
    check_shape("indices", indices, "M, k", (queries, None))
    check_tensor("target", target, FLOATS, q.device)
    check_shape("target", target, "M, k", (queries, indices.shape[1]))


def check_kernel_limits(q: Tensor) -> None:
    check_tensor("q", q, HALVES)
    if not (1 <= q.shape[1] <= _MOST_HEADS and 1 <= q.shape[2] <= _LARGEST_HEAD_SIZE):
        raise ValueError(
            f"q must have 1 to {_MOST_HEADS} heads of size 1 to {_LARGEST_HEAD_SIZE}, got shape {list(q.shape)}"
        )
