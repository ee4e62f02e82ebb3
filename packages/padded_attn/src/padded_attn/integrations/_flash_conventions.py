"""Translates FlashAttention's options, which diffusers also uses. It switches them off by a number, not by `None`."""

from collections.abc import Sequence

import torch
from torch import SymInt, Tensor

from .._common.arguments import check_flag, check_number


def as_window(window_size: Sequence[int] | Tensor) -> tuple[int | None, int | None] | None:
    """A negative side has no limit."""
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2 or not all(isinstance(x, (int, SymInt)) for x in sides):
        raise TypeError(f"window_size must be two ints, with -1 for no limit, got {window_size!r}")
    left, right = (None if side < 0 else side for side in sides)
    return None if left is None and right is None else (left, right)


def as_softcap(softcap: float) -> float | None:
    check_number("softcap", softcap)
    return None if softcap <= 0 else softcap


def as_flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 puts the heads before the queries, and marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def hides_later_keys(causal: bool, window: tuple[int | None, int | None] | None) -> bool:
    """A window that ends at its query is causal too."""
    check_flag("causal", causal)
    return causal or (window is not None and window[1] == 0)
