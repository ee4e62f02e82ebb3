"""A block that uses the float32 functions trains alike on one process, under FSDP2 and under tensor parallelism."""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from forgetting_attn import parallel_forgetting_attn
from fused_softmax import fused_softmax
from kernel_shared import assert_close
from padded_attn import padded_attention
from rotary import rms_norm_rotary

BATCH, TOKENS, HEADS, SIZE = 2, 6, 2, 16
WIDTH = HEADS * SIZE


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.g, self.out = nn.Linear(WIDTH, HEADS), nn.Linear(WIDTH, WIDTH)
        shared = {"q_norm": torch.rand(SIZE), "k_norm": torch.rand(SIZE)}
        self.shared = nn.ParameterDict(shared | {"sinks": torch.randn(HEADS)})
        self.cos, self.sin = torch.randn(2, TOKENS, SIZE)

    def forward(self, x, real):
        q, k, v = (layer(x).unflatten(-1, (-1, SIZE)) for layer in (self.q, self.k, self.v))
        q, k = rms_norm_rotary(q, k, self.shared.q_norm, self.shared.k_norm, self.cos, self.sin)
        y = padded_attention(q, k, v, real, causal=True, sinks=self.shared.sinks)
        y = y + parallel_forgetting_attn(q, k, v, -self.g(x).sigmoid()) + fused_softmax(q)
        return self.out(y.flatten(2))


def train(model, x, real):
    """The gradients of a step, and the weights after it."""
    model(x, real).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return {name: (weight.grad, weight.detach()) for name, weight in model.named_parameters()}


def check_training(mesh):
    torch.manual_seed(0)
    model, x, real = Block(), torch.randn(BATCH, TOKENS, WIDTH), torch.rand(BATCH, TOKENS) < 0.8
    expected = train(copy.deepcopy(model), x, real)

    own = slice(mesh.get_rank(), mesh.get_rank() + 1)
    by_batch = train(fully_shard(copy.deepcopy(model), mesh=mesh), x[own], real[own])

    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkvg"}
    parallelize_module(model, mesh, plan | {"out": RowwiseParallel()})
    distribute_module(model.shared, mesh)
    by_heads = train(model, distribute_tensor(x, mesh, [Replicate()]), real)

    for engine, results in {"FSDP2": by_batch, "tensor parallelism": by_heads}.items():
        for name, pair in expected.items():
            for actual, wanted in zip(results[name], pair, strict=True):
                assert_close(actual.full_tensor(), wanted, name=f"{name} under {engine}")
