"""A block that uses all five packages trains alike on one process, under FSDP2 and under tensor parallelism."""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from forgetting_attn import parallel_forgetting_attn
from fp8_index import sparse_attention
from fused_softmax import fused_softmax
from kernel_shared import assert_close
from padded_attn import padded_attention
from rotary import rms_norm_rotary

BATCH, TOKENS, HEADS, SIZE = 2, 6, 4, 16
WIDTH = HEADS * SIZE


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, width, bias=False) for width in (WIDTH, WIDTH // 2, WIDTH // 2))
        self.g, self.out = nn.Linear(WIDTH, HEADS), nn.Linear(WIDTH, WIDTH)
        shared = {"q_norm": torch.rand(SIZE), "k_norm": torch.rand(SIZE), "memory": torch.randn(8, SIZE)}
        self.shared = nn.ParameterDict(shared | {"sinks": torch.randn(HEADS)})
        self.cos, self.sin = torch.randn(2, TOKENS, SIZE)

    def forward(self, x, real):
        q, k, v = (layer(x).unflatten(-1, (-1, SIZE)) for layer in (self.q, self.k, self.v))
        q, k = rms_norm_rotary(q, k, self.shared.q_norm, self.shared.k_norm, self.cos, self.sin)
        y = padded_attention(q, k, v, real, causal=True, sinks=self.shared.sinks)
        y = y + parallel_forgetting_attn(q, k, v, -self.g(x).sigmoid()) + fused_softmax(q)
        indices = torch.arange(4).expand(len(x) * TOKENS, 4)
        recalled = sparse_attention(q.flatten(0, 1).half(), self.shared.memory.half(), indices, 0.2, value_size=SIZE)
        return self.out((y + recalled.float().view(y.shape)).flatten(2))


def train(model, x, real):
    """The gradients of a second step, and the weights after it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(x, real).square().mean().backward()
        optimizer.step()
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
                # The sparse attention rounds to fp16, so that is the budget of all that it reaches.
                assert_close(actual.full_tensor(), wanted, eager=wanted.half(), name=f"{name} under {engine}")
