"""Times the softmax at many row lengths, beside `torch.compile` and a plain copy. `plot_widths.py` draws the result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench import eager
from torch import Tensor

from fused_softmax import fused_softmax
from kernel_shared import benchmark
from kernel_shared.measure import Case
from kernel_shared.timing import gpu_ms

# Each tile shape costs a compile. Most of the odd widths lie just past a tile's size, where the most lanes are idle.
EVEN = (4, 8, 16, 32, 64, 100, 128, 200, 256, 384, 700, 1002, 1024, 2048, 3002, 4096, 8192, 8208, 32768, 2**17 + 16)
ODD = (5, 17, 33, 65, 129, 259, 511, 813, 1025, 2047, 4097, 8191, 8193, 32769, 2**17 + 1)
COMPILED = (5, 8, 32, 33, 128, 129, 813, 1024, 4096, 8193, 32768, 2**17 + 1)
ELEMENTS = 1 << 26
HEADS = 4
SLICE_ELEMENTS = 1 << 18


def shape_of(width: int) -> tuple[int, ...]:
    """`[1, N, H, Q, K]` with about `ELEMENTS` elements. Q is chosen to keep the bias a small share of the traffic."""
    queries = max(1, SLICE_ELEMENTS // (HEADS * width))
    return 1, round(ELEMENTS / (HEADS * queries * width)), HEADS, queries, width


def inputs(width: int) -> tuple[Tensor, Tensor, Tensor]:
    logits = torch.randn(shape_of(width), device="cuda", dtype=torch.bfloat16)
    mask = torch.rand(1, logits.shape[1], width, device="cuda") > 0.1
    mask[..., 0] = True  # PyTorch would give NaN for a wholly hidden row.
    return logits, mask.to(logits.dtype), torch.randn_like(logits[:, :1])


def prepared(width: int, backward: bool, compiled: bool) -> Callable[[], Any]:
    softmax: Callable[..., Tensor] = fused_softmax
    if compiled:
        torch.compiler.reset()
        softmax = torch.compile(eager, fullgraph=True, dynamic=False)
    logits, mask, bias = inputs(width)
    if backward:
        return benchmark.with_backward(lambda logits, bias: softmax(logits, mask, bias), logits, bias)
    return partial(softmax, logits, mask, bias)


def copy(passes: int) -> Callable[[], Any]:
    return torch.randn(ELEMENTS * passes // 2, device="cuda", dtype=torch.bfloat16).clone


def terabytes_per_second(elements: int, call: Callable[[], Any]) -> float:
    return 2 * elements / gpu_ms(call, repeats=7) / 1e9


def cases() -> list[Case]:
    """Only the bytes that any softmax must move are counted: 2 passes over the logits, or 5 with the backward pass."""
    result = []
    for name, passes in (("forward", 2), ("with backward", 5)):
        rate = partial(terabytes_per_second, passes * ELEMENTS)
        result.append(Case(f"{name}, TB/s", "copy", partial(copy, passes), rate))
        # The slow compiles start first.
        for width in sorted(EVEN + ODD, key=lambda width: (width not in COMPILED, width)):
            label, backward = f"{name}, K={width}, TB/s", passes == 5
            rate = partial(terabytes_per_second, passes * torch.Size(shape_of(width)).numel())
            result.append(Case(label, benchmark.OURS, partial(prepared, width, backward, False), rate))
            if width in COMPILED:
                result.append(Case(label, "torch.compile", partial(prepared, width, backward, True), rate))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "widths")
