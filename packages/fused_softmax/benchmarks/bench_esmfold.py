"""Times a full-size block of ESMFold's trunk in an eager loop, and finds its peak memory, patched and not."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fused_softmax.integrations.transformers import patch_esmfold, unpatch_esmfold
from kernel_shared import benchmark
from kernel_shared.measure import Case, import_before_forking
from kernel_shared.timing import EagerLoop

# Residues, dtype, the chunk size of triangle attention, and whether the backward pass runs too.
WORKLOADS = [
    (384, torch.float32, None, False),
    (384, torch.bfloat16, None, False),
    (700, torch.bfloat16, 128, False),
    (259, torch.bfloat16, None, True),
    (384, torch.bfloat16, None, True),
]


@contextlib.contextmanager
def patched() -> Iterator[None]:
    patch_esmfold()
    try:
        yield
    finally:
        unpatch_esmfold()


def prepared(size: int, dtype: torch.dtype, chunk_size: int | None, training: bool) -> Callable[[], Any]:
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    config = TrunkConfig()
    with torch.device("cuda"):
        block = EsmFoldTriangularSelfAttentionBlock(config).to(dtype).requires_grad_(training)
    for parameter in block.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    states = [
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=training)
        for shape in ((1, size, config.sequence_state_dim), (1, size, size, config.pairwise_state_dim))
    ]
    forward = partial(block, *states, mask=torch.ones(1, size, device="cuda", dtype=dtype), chunk_size=chunk_size)
    if not training:
        return forward
    grad_outputs = [torch.randn_like(state) for state in states]
    return lambda: torch.autograd.grad(forward(), [*states, *block.parameters()], grad_outputs)[: len(states)]


def cases() -> list[Case]:
    result = []
    for size, dtype, chunk_size, training in WORKLOADS:
        task = "training" if training else "inference" if chunk_size is None else f"inference in chunks of {chunk_size}"
        prepare = partial(prepared, size, dtype, chunk_size, training)
        timers: dict[str, Callable[..., float]] = {"ms": EagerLoop(2, "ms"), "peak MiB": benchmark.peak_mib}
        for unit, timer in timers.items():
            label = f"{size} residues, {str(dtype).removeprefix('torch.')}, {task}, {unit}"
            result += [
                Case(label, benchmark.OURS, prepare, timer, patched, compare=True, precompile=unit == "ms"),
                Case(label, "transformers", prepare, timer, compare=True, precompile=False),
            ]
    return result


if __name__ == "__main__":
    import_before_forking("transformers.models.esm.modeling_esmfold")
    benchmark.main(cases(), Path(__file__).parent / "results" / "esmfold")
