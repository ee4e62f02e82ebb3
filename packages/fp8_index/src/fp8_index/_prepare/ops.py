"""The operators that prepare queries and keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache.ops import writer
from .._common.dispatch import Backend
from .._common.operators import Operator


class QueryOptions(NamedTuple):
    interleaved: bool
    hadamard: bool
    ue8m0: bool
    backend: Backend = None


class KeyOptions(NamedTuple):
    eps: float
    interleaved: bool
    hadamard: bool
    ue8m0: bool
    backend: Backend = None


def _values_and_weights(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=torch.float8_e4m3fn), q.new_empty(q.shape[:2], dtype=torch.float32)


PREPARE_QUERIES = Operator(
    "prepare_queries(Tensor q, Tensor weights, Tensor cos, Tensor sin, bool interleaved, bool hadamard, bool ue8m0) "
    "-> (Tensor, Tensor)",
    function="prepare_queries",
    options=QueryOptions,
    outputs=_values_and_weights,
    launcher=f"{__package__}.launch:prepare_queries",
)
PREPARE_KEYS = writer(
    "prepare_keys(Tensor k, Tensor norm_weight, Tensor norm_bias, Tensor cos, Tensor sin, Tensor(a5!) k_cache, "
    "Tensor(a6!)? k_s_cache, Tensor slot_mapping, float eps, bool interleaved, bool hadamard, bool ue8m0) -> ()",
    options=KeyOptions,
    launcher=f"{__package__}.launch:prepare_keys",
    constants=("k", "norm_weight", "norm_bias", "cos", "sin"),
)
