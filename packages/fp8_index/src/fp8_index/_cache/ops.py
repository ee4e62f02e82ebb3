"""The quantisers' operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._common.internals import in_torch_func
from .._common.operators import InPlace, Operator


class Options(NamedTuple):
    ue8m0: bool
    backend: Backend = None


class LatentOptions(NamedTuple):
    backend: Backend = None


def _values_and_scales(x: Tensor, _: Options) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[:-1], dtype=torch.float32)


def writer(schema: str, *, options: Any, launcher: str, constants: tuple[str, ...]) -> Operator:
    """An operator that stores its `constants` in a cache. Its schema lists the tensors, then the options in order."""
    function = schema.partition("(")[0]

    def with_gradient(*arguments: Any) -> None:
        """A cache that is a parameter is written as in an eager call. `torch.func` is sure to ask for the gradient."""
        if in_torch_func():
            raise NotImplementedError(f"the kernels of {function} have no gradient; pass backend='reference'")
        *tensors, (*values, _backend) = arguments
        with torch.no_grad():
            operator.op(*tensors, *values)

    operator = Operator(
        schema,
        function=function,
        options=options,
        outputs=lambda *_: (),
        launcher=launcher,
        gradient=InPlace(with_gradient),
        constants=constants,
    )
    return operator


QUANTIZE = Operator(
    "quantize(Tensor x, bool ue8m0) -> (Tensor, Tensor)",
    function="quantize",
    options=Options,
    outputs=_values_and_scales,
    launcher=f"{__package__}.launch:quantize",
)
WRITE_CACHE = writer(
    "write_cache(Tensor k, Tensor(a1!) k_cache, Tensor(a2!)? k_s_cache, Tensor slot_mapping, bool ue8m0) -> ()",
    options=Options,
    launcher=f"{__package__}.launch:write_cache",
    constants=("k",),
)
WRITE_LATENT_CACHE = writer(
    "write_latent_cache(Tensor latent, Tensor k_rope, Tensor(a2!) cache, Tensor slot_mapping) -> ()",
    options=LatentOptions,
    launcher=f"{__package__}.launch:write_latent_cache",
    constants=("latent", "k_rope"),
)
