"""The shapes that the benchmark and the tuner time, in bf16."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from forgetting_attn import parallel_forgetting_attn
from kernel_shared import small_attention
from kernel_shared.benchmark import with_backward

Attention: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Timed: TypeAlias = Callable[[Attention, "Workload"], Callable[[], Any]]

GATES = {"slow": (-0.001, 0.0), "fast": (-0.1, -0.01)}
"""The ranges of the uniformly drawn gates. With slow ones, nothing can be pruned."""


class Workload(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    k_heads: int
    size: int
    gates: str = "slow"
    queries: int | None = None
    """If they are fewer than the tokens."""

    def __str__(self) -> str:
        heads = f"{self.q_heads}/{self.k_heads} heads of {self.size}"
        queries = "" if self.queries is None else f"Tq={self.queries}, "
        return f"B={self.batch}, {queries}T={self.tokens}, {heads}, {self.gates} gates"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        q, k, v = (
            torch.randn(self.batch, self.tokens, heads, self.size, device="cuda", dtype=torch.bfloat16)
            for heads in (self.q_heads, self.k_heads, self.k_heads)
        )
        return q[:, : self.queries], k, v, torch.empty(q.shape[:3], device="cuda").uniform_(*GATES[self.gates])


LARGE = [
    Workload(4, 4096, 16, 16, 64),
    Workload(1, 16384, 24, 24, 64),
    Workload(2, 8192, 16, 16, 128),
    Workload(2, 8192, 32, 8, 128),
]
FEW_JOBS = [Workload(1, 4096, 32, 1, 128), *(Workload(1, 32768, 8, 8, 128, queries=queries) for queries in (24, 128))]
PACKED = Workload(1, 65536, 16, 16, 64)
"""To be cut into sequences by `in_sequences`."""


def in_sequences(length: int, timed: Timed, workload: Workload) -> Callable[[], Any]:
    cu_seqlens = torch.arange(0, workload.tokens + length, length, device="cuda").clamp(max=workload.tokens)
    return timed(partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens), workload)


def with_slow_gates(attention: Attention, tokens: int, dtype: torch.dtype) -> tuple[Attention, list[Tensor]]:
    """Once given `attention`, a contender for `small_attention`."""
    q, k, v = small_attention.inputs(tokens, dtype)
    return attention, [q, k, v, torch.empty(q.shape[:3], device="cuda").uniform_(*GATES["slow"])]


def forward(attention: Attention, workload: Workload) -> Callable[[], Any]:
    return partial(attention, *workload.inputs())


def forward_and_backward(attention: Attention, workload: Workload) -> Callable[[], Any]:
    return with_backward(attention, *workload.inputs())
