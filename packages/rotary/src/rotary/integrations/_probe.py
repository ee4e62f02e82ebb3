"""Finds out, by calling it, which rotation a function `f(q, k, cos, sin)` of transformers computes."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rotate.form import Form
from .._rotate.formula import rotate

DTYPE_PAIRS = (
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float32),
)
"""The dtypes of the states and of the tables that are probed. Autocast gives the mixed ones."""
_HEAD_SIZE, _PARTIAL_SIZE = 24, 8


class Convention(NamedTuple):
    form: Form
    first_half: bool
    """Only the first half of each row of the tables is used."""
    promotes: bool
    """The results take the tables' dtype where that is wider."""
    deinterleaves: bool
    """The even features are moved in front of the odd ones before the rotation, and stay there."""

    def operands(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if self.first_half:
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        if self.promotes and q.dtype != cos.dtype:
            q, k = q.to(cos.dtype), k.to(cos.dtype)
        if self.deinterleaves:
            q, k = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k))
        return q, k, cos, sin

    @property
    def features_per_column(self) -> int:
        return 2 if self.form.per_pair and not self.first_half else 1

    def describe(self) -> str:
        pairing = "adjacent features" if self.form.interleaved else "halves"
        action = "de-interleaves, then pairs" if self.deinterleaves else "pairs"
        return f"{action} {pairing}, with an angle per {'pair' if self.form.per_pair else 'feature'}"


class Call(NamedTuple):
    partial: bool
    head_axis: int
    """transformers' `unsqueeze_dim`."""


@torch.autocast("cpu", enabled=False)
def identify(function: Callable[..., Any]) -> tuple[Convention, tuple[Call, ...]] | None:
    """The convention that `function` follows bit for bit, and the kinds of call in which it does."""
    tables = ((False, False), (True, False), (True, True))
    pairings = ((False, False), (True, False), (False, True))
    for (interleaved, deinterleaves), (per_pair, first_half), round_once, promotes in itertools.product(
        pairings, tables, (False, True), (False, True)
    ):
        convention = Convention(Form(interleaved, per_pair, round_once), first_half, promotes, deinterleaves)
        calls = tuple(
            call
            for call in itertools.starmap(Call, itertools.product((False, True), (1, 2)))
            if all(_agrees(function, convention, call, *dtypes) for dtypes in DTYPE_PAIRS)
        )
        if calls:
            return convention, calls
    return None


def takes_fewer_queries(function: Callable[..., Any], convention: Convention) -> bool:
    """Whether `function` is written for fewer queries than keys, which one launch cannot rotate."""
    k = torch.zeros(1, 1, 5, _HEAD_SIZE, device="cpu")
    table = k[0, ..., : _HEAD_SIZE // convention.features_per_column]
    try:
        function(k[:, :, :3], k, table, table)
    except Exception:
        return False
    return True


def _agrees(
    function: Callable[..., Any], convention: Convention, call: Call, dtype: torch.dtype, table_dtype: torch.dtype
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(dtype)

    # The tables are not those of real angles, so no symmetry of theirs can hide a difference.
    width = (_PARTIAL_SIZE if call.partial else _HEAD_SIZE) // convention.features_per_column
    q, k = (draw(dtype, 2, heads, 5, _HEAD_SIZE).transpose(1, call.head_axis) for heads in (6, 3))
    cos, sin = draw(table_dtype, 2, 2, 5, width)
    *states, own_cos, own_sin = convention.operands(q, k, cos, sin)
    own_cos, own_sin = own_cos.unsqueeze(call.head_axis), own_sin.unsqueeze(call.head_axis)
    expected = [rotate(x, own_cos, own_sin, convention.form) for x in states]
    try:
        results = function(q, k, cos, sin, **({} if call.head_axis == 1 else {"unsqueeze_dim": call.head_axis}))
        return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(results, expected, strict=True))
    except Exception:  # A function with other arguments or shapes may fail in any way.
        return False
