"""The sparse attention that is timed: 2048 random keys for each query, in bf16."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8_index
from kernel_shared.benchmark import with_backward
from kernel_shared.sparse import fp8_cache

PICKS, SCALE, PAGE_SIZE = 2048, 192**-0.5, 64
_randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


class Layer(NamedTuple):
    queries: int
    heads: int
    keys: int
    decoding: bool = False
    """Whether each query is a request with so many keys of its own, in an FP8 cache."""

    def __str__(self) -> str:
        if self.decoding:
            return f"FP8 decoding, B={self.queries}, T={self.keys}, {self.heads} heads"
        return f"{self.queries} queries on {self.keys} keys, {self.heads} heads"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        chosen = [
            torch.rand(len(part), self.keys, device="cuda").topk(PICKS)[1]
            for part in torch.arange(self.queries).split(4096)
        ]
        q, indices = _randn(self.queries, self.heads, 576), torch.cat(chosen).int()
        if not self.decoding:
            return q, _randn(self.keys, 576), indices
        indices += self.keys * torch.arange(self.queries, device="cuda")[:, None]
        return q, fp8_cache(_randn(self.queries * self.keys // PAGE_SIZE, PAGE_SIZE, 1, 576)), indices


PREFILL = [Layer(4096, heads, 32768) for heads in (128, 64, 32, 16)]
DECODING = [Layer(requests, heads, 8192, True) for heads in (128, 64, 16) for requests in (64, 1)]


def draw_layers(seed: int, count: int) -> list[Layer]:
    """Shapes that nothing was tuned on. Every other one decodes."""
    draws, layers = random.Random(seed), []
    for index in range(count):
        decoding = index % 2 == 1
        queries = round(2 ** (draws.uniform(0, 8) if decoding else draws.uniform(5, 12)))
        layers.append(Layer(queries, draws.choice((8, 16, 32, 64, 128)), PAGE_SIZE * draws.randint(33, 256), decoding))
    return layers


def forward(layer: Layer) -> Callable[[], Any]:
    return partial(fp8_index.sparse_attention, *layer.inputs(), SCALE)


def forward_and_backward(layer: Layer) -> Callable[[], Any]:
    q, kv, indices = layer.inputs()
    return with_backward(partial(fp8_index.sparse_attention, indices=indices, scale=SCALE), q, kv)


def target_and_loss(
    layer: Layer, functions: Any = fp8_index, wrap: Callable[..., Any] = lambda x: x
) -> Callable[[], Any]:
    """With the gradients of an indexer of 64 heads."""
    q, kv, indices = layer.inputs()
    lse = fp8_index.sparse_attention(q, kv, indices, SCALE, return_lse=True)[1]

    def loss(*of_indexer: Tensor) -> Tensor:
        return functions.indexer_loss(*of_indexer, indices, functions.attention_target(q, kv, indices, lse, SCALE))

    return with_backward(
        wrap(loss), _randn(layer.queries, 64, 128), _randn(layer.keys, 128), _randn(layer.queries, 64) / 90
    )
