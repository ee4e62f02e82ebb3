"""The shapes that the benchmark and the tuner time, in bf16."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from kernel_shared import small_attention
from kernel_shared.benchmark import with_backward
from padded_attn import padded_attention

Attention: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    name: str
    batch: int
    tokens: int
    heads: int
    size: int
    padding: str | None
    """The kind "joint" has 77 or 300 of 512 text tokens, then an image. Otherwise lengths run evenly from S/4 to S."""
    queries: int | None = None
    """If given, the mask is for the keys alone."""
    group: int = 1

    def __str__(self) -> str:
        tokens = f"S={self.tokens}" if self.queries is None else f"Sq={self.queries}, Sk={self.tokens}"
        heads = f"{self.heads}" if self.group == 1 else f"{self.heads}/{self.heads // self.group}"
        return f"{self.name}: B={self.batch}, {tokens}, {heads} heads of {self.size}"

    def inputs(self) -> list[Tensor]:
        shapes = [(self.queries or self.tokens, self.heads), *[(self.tokens, self.heads // self.group)] * 2]
        return [torch.randn(self.batch, *shape, self.size, device="cuda", dtype=torch.bfloat16) for shape in shapes]

    def mask(self) -> Tensor | None:
        if self.padding is None:
            return None
        positions = torch.arange(self.tokens, device="cuda")
        if self.padding == "joint":
            return (positions < torch.tensor([[77], [300]], device="cuda")) | (positions >= 512)
        mask = positions < torch.linspace(self.tokens / 4, self.tokens, self.batch, device="cuda").int()[:, None]
        return mask.flip(1) if self.padding == "left" else mask


JOINT = Workload("joint", 2, 4608, 24, 128, "joint")
RAGGED = Workload("ragged", 8, 2048, 16, 128, "right")
BERT = Workload("bert", 64, 512, 12, 64, "right")
DENSE = Workload("dense", 1, 16384, 12, 128, None)
HEAD_SIZES = [JOINT._replace(heads=16, size=size) for size in (64, 72, 96, 256)]
CROSS = Workload("cross", 4, 77, 16, 64, "right", queries=4096)
DECODE = [Workload("decode", batch, 8192, 32, 128, "left", queries=1, group=4) for batch in (2, 32)]
SMALL = Workload("small", 2, 84, 8, 64, "right")


def ours(workload: Workload) -> Attention:
    mask = workload.mask()
    return partial(padded_attention, key_mask=mask, query_mask=None if workload.queries else mask)


def sdpa_options(workload: Workload) -> dict[str, Any]:
    mask = workload.mask()
    return {"attn_mask": None if mask is None else mask[:, None, None], "enable_gqa": workload.group > 1}


def unpadded_causal(tokens: int, dtype: torch.dtype) -> tuple[Attention, list[Tensor]]:
    """The contender for `small_attention`. Its masks hide nothing, but the kernels cannot know that beforehand."""
    mask = torch.ones(small_attention.BATCH, tokens, dtype=torch.bool, device="cuda")
    attention = partial(padded_attention, key_mask=mask, query_mask=mask, causal=True)
    return attention, small_attention.inputs(tokens, dtype)


def forward(contender: Callable[[Workload], Attention], workload: Workload) -> Callable[[], Any]:
    return partial(contender(workload), *workload.inputs())


def forward_and_backward(contender: Callable[[Workload], Attention], workload: Workload) -> Callable[[], Any]:
    return with_backward(contender(workload), *workload.inputs())
