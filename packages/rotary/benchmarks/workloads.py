"""The shapes that the benchmark and the tuner time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotary import apply_rotary_pos_emb


class Workload(NamedTuple):
    tokens: int
    q_heads: int
    k_heads: int
    head_size: int

    def __str__(self) -> str:
        return f"T={self.tokens}, {self.q_heads}/{self.k_heads} heads of {self.head_size}"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        q, k = (
            torch.randn(1, self.tokens, heads, self.head_size, device="cuda", dtype=torch.bfloat16)
            for heads in (self.q_heads, self.k_heads)
        )
        angles = (torch.rand(1, self.tokens, self.head_size // 2, device="cuda") * 100).repeat(1, 1, 2)
        return q, k, angles.cos().bfloat16(), angles.sin().bfloat16()


LARGE = [
    Workload(16384, 32, 8, 128),
    Workload(4096, 32, 8, 128),
    Workload(16384, 28, 4, 128),
    Workload(32768, 12, 12, 64),
]
SMALL = Workload(32, 32, 8, 128)


def ours(workload: Workload) -> Callable[[], Any]:
    q, k, cos, sin = workload.inputs()
    return lambda: apply_rotary_pos_emb(q, k, cos, sin)
