"""The quantisers' operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.internals import in_torch_func
from .._common.operators import InPlace, Operator


class Options(NamedTuple):
    ue8m0: bool
    backend: Backend = None


def _values_and_scales(x: Tensor, _: Options) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _write_with_gradient(k: Tensor, k_cache: Tensor, k_s_cache: Tensor | None, slots: Tensor, options: Options) -> None:
    """A cache that is a parameter is written as in an eager call. `torch.func` is sure to ask for the gradient."""
    if in_torch_func():
        raise NotImplementedError("the kernels of write_cache have no gradient; pass backend='reference'")
    with torch.no_grad():
        WRITE_CACHE.op(k, k_cache, k_s_cache, slots, options.ue8m0)


QUANTIZE = Operator(
    "quantize(Tensor x, bool ue8m0) -> (Tensor, Tensor)",
    function="quantize",
    options=Options,
    outputs=_values_and_scales,
    launcher=f"{__package__}.launch:quantize",
)
WRITE_CACHE = Operator(
    "write_cache(Tensor k, Tensor(a1!) k_cache, Tensor(a2!)? k_s_cache, Tensor slot_mapping, bool ue8m0) -> ()",
    function="write_cache",
    options=Options,
    outputs=lambda *_: (),
    launcher=f"{__package__}.launch:write_cache",
    gradient=InPlace(_write_with_gradient),
    constants=("k",),
)
