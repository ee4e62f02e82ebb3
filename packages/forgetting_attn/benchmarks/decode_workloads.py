"""The unpaged decoding steps that the benchmark and the tuner time, in bf16 with float32 gates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from forgetting_attn import forgetting_attn_decode
from kernel_shared.decoding import Requests


def unpaged(lengths: Sequence[int], q_heads: int, k_heads: int, size: int) -> Requests:
    return Requests(lengths, 1, (q_heads, k_heads), (size, size), None, torch.bfloat16, gates=(-0.001, 0))


FULL = (16384,) * 32
UNGROUPED_64 = unpaged(FULL, 16, 16, 64)
WORKLOADS = [
    UNGROUPED_64,
    unpaged(FULL, 32, 8, 64),
    unpaged(FULL, 16, 16, 128),
    unpaged(FULL, 32, 8, 128),
    unpaged((131072,), 32, 8, 128),
    unpaged((8192,), 32, 8, 128),
    unpaged(range(512, 16385, 512), 32, 8, 128),
    unpaged((65536, *[256] * 7), 32, 8, 128),
]


def ours(requests: Requests) -> Callable[[], Any]:
    return partial(forgetting_attn_decode, **requests.arguments("cuda"))
