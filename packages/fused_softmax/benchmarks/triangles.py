"""The triangle attention that is timed: N rows of N tokens in bf16, with a tenth of the keys hidden."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fused_softmax import pair_bias_attention
from kernel_shared.benchmark import with_backward

Contender: TypeAlias = Callable[["Triangle"], tuple[Callable[..., Tensor], list[Tensor]]]
"""Gives a function and its four inputs."""


class Triangle(NamedTuple):
    residues: int
    heads: int = 4
    size: int = 32

    def __str__(self) -> str:
        return f"N={self.residues}, {self.heads} heads of {self.size}"

    def inputs(self) -> tuple[list[Tensor], Tensor]:
        """q, k, v and the bias, as the views that a model makes of its projections, and the mask."""
        n, random = self.residues, partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        tokens = [random(1, n, n, self.heads, self.size).transpose(2, 3) for _ in "qkv"]
        return [*tokens, random(1, 1, n, n, self.heads).movedim(4, 2)], torch.rand(1, n, n, device="cuda") > 0.1


def ours(triangle: Triangle) -> tuple[Callable[..., Tensor], list[Tensor]]:
    inputs, mask = triangle.inputs()
    return partial(pair_bias_attention, mask=mask), inputs


def forward(contender: Contender, triangle: Triangle) -> Callable[[], Any]:
    function, inputs = contender(triangle)
    return partial(function, *inputs)


def forward_and_backward(contender: Contender, triangle: Triangle) -> Callable[[], Any]:
    function, inputs = contender(triangle)
    return with_backward(function, *inputs)
