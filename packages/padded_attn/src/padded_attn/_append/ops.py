"""The operator of appending."""

from typing import Any, NamedTuple

import torch

from .._common.dispatch import Backend
from .._common.operators import InPlace, Operator

FUNCTION = "flash_attn_with_kvcache"
"""The public name that refusals give."""


class Options(NamedTuple):
    backend: Backend = None


def _append_without_gradient(*tensors_and_options: Any) -> None:
    """A cache that requires a gradient is written as in an eager call, since decoding has none."""
    with torch.no_grad():
        APPEND.op(*tensors_and_options[:-1])


APPEND = Operator(
    "append(Tensor k, Tensor v, Tensor(a2!) k_cache, Tensor(a3!) v_cache, Tensor cache_seqlens, Tensor? block_table)"
    " -> ()",
    function=FUNCTION,
    options=Options,
    outputs=lambda *_: (),
    launcher=f"{__package__}.launch:append",
    gradient=InPlace(_append_without_gradient),
    constants=("k", "v"),
)
