"""Times long training calls beside cuDNN, the fastest of PyTorch's backends for them. Times are in ms."""

from functools import partial
from pathlib import Path

import torch
from bench_shapes import as_ours, ours, sdpa
from model_shapes import Shape
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernel_shared import benchmark
from kernel_shared.measure import Case

SHAPES = [
    Shape(name, 4, 4096, 4096, 16, 16, size, size, name == "causal", True, torch.bfloat16, None)
    for size in (128, 64)
    for name in ("dense", "causal")
]


def cases() -> list[Case]:
    result, cudnn = [], SDPBackend.CUDNN_ATTENTION
    for shape in SHAPES:
        case = partial(Case, f"{shape}, with backward", compare=True)
        peer = partial(case, context=partial(sdpa_kernel, cudnn), comparable=partial(as_ours, shape), precompile=False)
        result += [case(benchmark.OURS, partial(ours, shape)), peer("cuDNN", partial(sdpa, shape, cudnn))]
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "backward")
