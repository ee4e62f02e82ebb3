"""The shapes that the benchmark and the tuner time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from kernel_shared.benchmark import with_backward

Softmax: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    sequences: int
    heads: int
    size: int

    def __str__(self) -> str:
        return f"N={self.sequences}, H={self.heads}, S={self.size}"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Logits `[1, N, H, S, S]`, a mask `[1, N, S]` in their dtype as FastFold has it, and a bias shared over N."""
        logits, bias = (
            torch.randn(1, count, self.heads, self.size, self.size, device="cuda", dtype=torch.bfloat16)
            for count in (self.sequences, 1)
        )
        mask = (torch.rand(1, self.sequences, self.size, device="cuda") > 0.1).to(logits.dtype)
        return logits, mask, bias


LARGE = [
    Workload(256, 4, 256),
    Workload(128, 8, 384),
    Workload(32, 4, 1024),
    Workload(8192, 8, 32),
    Workload(512, 8, 129),
    Workload(256, 4, 259),
    Workload(64, 4, 700),
]
SMALL = Workload(4, 4, 32)


def forward(softmax: Softmax, workload: Workload) -> Callable[[], Any]:
    inputs = workload.inputs()
    return lambda: softmax(*inputs)


def forward_and_backward(softmax: Softmax, workload: Workload) -> Callable[[], Any]:
    logits, mask, bias = workload.inputs()
    return with_backward(lambda logits, bias: softmax(logits, mask, bias), logits, bias)
