"""The shapes that the benchmark and the tuner time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rotary import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding


class Workload(NamedTuple):
    tokens: int
    q_heads: int
    k_heads: int
    head_size: int
    rotated: int | None = None
    interleaved: bool = False
    layout: Literal["", "fused QKV", "heads first"] = ""
    call: Literal["", "in place", "backward", "positions", "norm", "norm backward"] = ""
    offset: int = 0
    inverse: bool = False

    def __str__(self) -> str:
        shape = f"T={self.tokens}, {self.q_heads}/{self.k_heads} heads of {self.head_size}"
        rotated = f"{self.rotated} rotated" if self.rotated else ""
        rotated += f" from {self.offset}" if self.offset else ""
        details = ("interleaved" * self.interleaved, self.layout, self.call, "inverse" * self.inverse)
        return ", ".join(filter(None, (shape, rotated, *details)))

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        heads = [self.q_heads, self.k_heads, self.k_heads]
        if self.layout == "fused QKV":
            q, k, _ = _random(1, self.tokens, sum(heads), self.head_size).split(heads, 2)
        elif self.layout == "heads first":
            q, k = (_random(1, count, self.tokens, self.head_size).transpose(1, 2) for count in heads[:2])
        else:
            q, k = (_random(1, self.tokens, count, self.head_size) for count in heads[:2])
        angles = torch.rand(1, self.tokens, (self.rotated or self.head_size) // 2, device="cuda") * 100
        angles = angles if self.interleaved else angles.repeat(1, 1, 2)
        return q, k, angles.cos().bfloat16(), angles.sin().bfloat16()

    def norm_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, cos, sin = self.inputs()
        return q, k, _random(self.head_size), _random(self.head_size), cos, sin


LARGE = [
    Workload(16384, 32, 8, 128),
    Workload(4096, 32, 8, 128),
    Workload(16384, 28, 4, 128),
    Workload(32768, 12, 12, 64),
]
PARTIAL = [Workload(16384, 16, 2, 256, rotated=64), Workload(16384, 32, 32, 80, rotated=20)]
POSITIONS = LARGE[0]._replace(layout="fused QKV", call="positions")
FORMS = [
    *PARTIAL,
    Workload(16384, 16, 4, 512),
    LARGE[0]._replace(interleaved=True),
    LARGE[0]._replace(layout="fused QKV"),
    LARGE[0]._replace(layout="heads first"),
    LARGE[0]._replace(call="in place"),
    LARGE[0]._replace(call="backward"),
    POSITIONS,
    POSITIONS._replace(inverse=True),
    Workload(16384, 64, 1, 512, rotated=64, interleaved=True, call="positions", offset=448),
    Workload(16384, 64, 1, 128, rotated=64, interleaved=True, call="positions", offset=64, inverse=True),
]
NORM = LARGE[0]._replace(call="norm")
NORM_BACKWARD = LARGE[0]._replace(call="norm backward")
SMALL = Workload(32, 32, 8, 128)


def ours(workload: Workload) -> Callable[[], Any]:
    if workload.call.startswith("norm"):
        return with_norm(rms_norm_rotary, workload)
    q, k, cos, sin = workload.inputs()
    if workload.call == "backward":
        return _backward(partial(apply_rotary_pos_emb, complex_mode=workload.interleaved), (q, k), cos, sin)
    if workload.call == "positions":
        pairs = (workload.rotated or workload.head_size) // 2
        cache = torch.cat((cos[0, :, :pairs], sin[0, :, :pairs]), 1)
        positions = torch.randperm(workload.tokens, device="cuda")
        query, key = q[0].flatten(1), k[0].flatten(1)
        offset, inverse, is_neox = workload.offset, workload.inverse, not workload.interleaved

        def rotate() -> tuple[Tensor, Tensor]:
            rotary_embedding(
                positions, query, key, workload.head_size, cache, is_neox, rope_dim_offset=offset, inverse=inverse
            )
            return query, key

        return rotate
    q_embed, k_embed = (q, k) if workload.call == "in place" else (None, None)
    return partial(apply_rotary_pos_emb, q, k, cos, sin, q_embed, k_embed, workload.interleaved)


def with_norm(function: Callable[..., Any], workload: Workload) -> Callable[[], Any]:
    inputs = workload.norm_inputs()
    if workload.call == "norm backward":
        return _backward(function, inputs[:4], *inputs[4:])
    return partial(function, *inputs)


def _backward(function: Callable[..., Any], leaves: tuple[Tensor, ...], *tables: Tensor) -> Callable[[], Any]:
    outputs = function(*(x.requires_grad_() for x in leaves), *tables)
    return partial(torch.autograd.grad, outputs, leaves, [torch.randn_like(x) for x in outputs], retain_graph=True)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
