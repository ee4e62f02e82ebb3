"""What transformers builds once per forward pass, and hands to every attention layer as its mask."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    """Which keys each query sees, in the kernels' terms."""

    causal: bool = False
    real_keys: Tensor | None = None
    """`[B, Sk]`. This and the fields below count the keys that `select` leaves."""
    left: int | None = None
    right: int | None = None
    segment_ids: Tensor | None = None
    """Never decreasing along a row."""
    bias: Tensor | None = None
    live_keys: int | Tensor | None = None
    """Of a partly filled static cache, the slots to read so that the last key belongs to the last query: how many,
    or their order if that count lives on the device."""

    def select(self, x: Tensor, axis: int) -> Tensor:
        """Apply `live_keys` to the axis of `x` that has an entry per slot."""
        if isinstance(self.live_keys, Tensor):
            return x.index_select(axis, self.live_keys.to(x.device))
        return x if self.live_keys is None else x.narrow(axis, 0, self.live_keys)


class PaddedAttnMask:
    """Stands for the additive mask of eager attention, and builds that only if a model computes with it."""

    # With a static cache, `generate` builds the mask and the model builds it again. This tells both that it is done.
    ndim = 4

    def __init__(
        self,
        pattern: Pattern,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device | str,
        first_query: int | Tensor,
        spell_out: Callable[[], Pattern],
    ) -> None:
        """`spell_out` gives the same pattern as a bool bias."""
        self.pattern, self.shape, self.dtype, self.device = pattern, shape, dtype, device
        self.first_query, self._spell_out = first_query, spell_out
        self._tensor: Tensor | None = None
        self.packed: tuple[Tensor, Pattern, Pattern] | None = None
        """What marked the documents, and the pattern before and after. The first layer leaves it for the others."""

    def as_tensor(self) -> Tensor:
        if self._tensor is None:
            dense = self._spell_out()
            assert dense.bias is not None
            visible = dense.bias if dense.real_keys is None else dense.bias & dense.real_keys[:, None, None]
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            self._tensor = hidden.masked_fill(visible, 0)
            # The model may edit it in place, so from now on the layers follow the tensor.
            self.pattern = dense._replace(bias=self._tensor)
        return self._tensor

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """Layers move what they need to their own device, so only a cast makes a tensor."""
        if any(isinstance(x, (torch.dtype, Tensor)) for x in (*arguments, *keywords.values())):
            return self.as_tensor().to(*arguments, **keywords)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"padded_attn's stand-in for the attention mask has no attribute {name!r}")
        return partial(_forward(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return function(*_as_tensors(arguments), **{name: _as_tensors(x) for name, x in (keywords or {}).items()})


def _as_tensors(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return [_as_tensors(each) for each in x] if isinstance(x, list) else tuple(_as_tensors(each) for each in x)
    return x.as_tensor() if isinstance(x, PaddedAttnMask) else x


def _forward(name: str) -> Callable[..., Any]:
    def method(self: PaddedAttnMask, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.as_tensor(), name)(*arguments, **keywords)

    return method


# Python looks for operators on the class, and never asks `__getattr__`.
for _operator in (
    *("getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
):
    setattr(PaddedAttnMask, f"__{_operator}__", _forward(f"__{_operator}__"))
