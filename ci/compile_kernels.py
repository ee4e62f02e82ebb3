"""Compiles typical calls of one package for GPUs that need not be there.

The interpreter runs code that the compiler refuses. This also fails if a kernel needs too much shared memory, or if
ptxas has made the mistake that `kernel_shared.sass` looks for.
"""

import argparse
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_shared.compile_only import GPUS, compiling_for

from .layout import PACKAGES


def _leaf(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def _forgetting_attn(package: Any) -> None:
    q, k, g = _leaf(2, 2048, 4, 128), _leaf(2, 2048, 2, 128), _leaf(2, 2048, 4)
    package.parallel_forgetting_attn(q, k, k, g).sum().backward()
    with torch.no_grad():
        package.forgetting_attn_decode(q[:, :1], k, k, g, torch.zeros(2, dtype=torch.int32))


def _fp8_index(package: Any) -> None:
    q, cache = (torch.empty(64, 64, 128, dtype=torch.float8_e4m3fn) for _ in range(2))
    scales, lengths = torch.empty(64, 64), torch.zeros(65, dtype=torch.int32)
    for requests in (1, 64):
        table = torch.zeros(requests, 8, dtype=torch.int32)
        package.fp8_index(q, scales, cache, scales, lengths[: requests + 1], lengths[:requests], table, causal=True)


def _fused_softmax(package: Any) -> None:
    for width in (129, 384, 9000):
        mask = torch.empty(1, 8, width, dtype=torch.bool)
        package.fused_softmax(_leaf(1, 8, 4, 16, width), mask, _leaf(1, 1, 4, 16, width)).sum().backward()


def _padded_attn(package: Any) -> None:
    q, k, mask = _leaf(2, 2048, 4, 64), _leaf(2, 2048, 2, 64), torch.empty(2, 2048, dtype=torch.bool)
    package.padded_attention(q, k, k, mask, query_mask=mask).sum().backward()
    package.padded_attention(q[:, :1], k, k, mask)


def _rotary(package: Any) -> None:
    q, k, table, weight = _leaf(2, 40, 8, 128), _leaf(2, 40, 2, 128), _leaf(40, 128).detach(), _leaf(128)
    torch.cat(package.apply_rotary_pos_emb(q, k, table, table), 2).sum().backward()
    torch.cat(package.rms_norm_rotary(q, k, weight, weight, table, table), 2).sum().backward()
    package.rotary_embedding(torch.zeros(40, dtype=torch.int64), q[0].detach(), None, 128, table, is_neox=False)


CALLS: dict[str, Callable[[Any], None]] = {
    "forgetting_attn": _forgetting_attn,
    "fp8_index": _fp8_index,
    "fused_softmax": _fused_softmax,
    "padded_attn": _padded_attn,
    "rotary": _rotary,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile typical calls, and print what each kernel uses.")
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("gpus", nargs="*", metavar="GPU", help=f"any of {', '.join(GPUS)}; the default is all")
    options = parser.parse_args()
    if unknown := set(options.gpus) - set(GPUS):
        parser.error(f"a GPU must be one of {', '.join(GPUS)}, got {', '.join(sorted(unknown))}")
    package = importlib.import_module(options.package)
    for gpu in options.gpus or GPUS:
        with compiling_for(gpu, package) as usage:
            CALLS[options.package](package)
        for kernel, shared_memory, registers, spilled in usage:
            print(f"{gpu:6}{kernel:28}{shared_memory:7} B shared {registers:4} registers {spilled:5} B spilled")


if __name__ == "__main__":
    main()
