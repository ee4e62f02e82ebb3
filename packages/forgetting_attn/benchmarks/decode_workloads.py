"""The decoding steps that the benchmark and the tuner time, in bf16 with float32 gates."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forgetting_attn import forgetting_attn_decode


class Requests(NamedTuple):
    lengths: tuple[int, ...]
    q_heads: int
    k_heads: int
    size: int

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        tokens = f"{longest}" if shortest == longest else f"{shortest} to {longest}"
        return f"B={len(self.lengths)}, T={tokens}, {self.q_heads}/{self.k_heads} heads of {self.size}"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, capacity = len(self.lengths), max(self.lengths)
        q, k, v = (
            torch.randn(batch, tokens, heads, self.size, device="cuda", dtype=torch.bfloat16)
            for tokens, heads in ((1, self.q_heads), (capacity, self.k_heads), (capacity, self.k_heads))
        )
        return q, k, v, torch.empty(batch, capacity, self.q_heads, device="cuda").uniform_(-0.001, 0)

    def live_bytes(self) -> int:
        return sum(self.lengths) * (2 * self.k_heads * self.size * 2 + self.q_heads * 4)


FULL = (16384,) * 32
UNGROUPED_64 = Requests(FULL, 16, 16, 64)
GROUPED_128 = Requests(FULL, 32, 8, 128)
ONE_LONG = Requests((131072,), 32, 8, 128)
ONE_SHORT = Requests((8192,), 32, 8, 128)
WORKLOADS = [
    UNGROUPED_64,
    Requests(FULL, 32, 8, 64),
    Requests(FULL, 16, 16, 128),
    GROUPED_128,
    ONE_LONG,
    ONE_SHORT,
    Requests(tuple(range(512, 16385, 512)), 32, 8, 128),
    Requests((65536, *[256] * 7), 32, 8, 128),
]


def ours(requests: Requests) -> Callable[[], Any]:
    return partial(forgetting_attn_decode, *requests.inputs(), torch.tensor(requests.lengths, device="cuda"))
