"""Times `prepare_queries`, `prepare_keys` and `write_latent_cache` beside their compiled references, in GPU ms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fp8_index
from fp8_index import reference
from kernel_shared import benchmark
from kernel_shared.measure import Case
from kernel_shared.timing import replay_ms

MODELS = {"DeepSeek-V3.2": (64, {"hadamard": True, "ue8m0": True}), "GLM-5": (32, {"interleaved": True})}
PAGES, PAGE_SIZE = 1024, 64
_randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def _slots(tokens: int) -> torch.Tensor:
    return torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:tokens]


def queries(tokens: int, heads: int) -> tuple[torch.Tensor, ...]:
    return _randn(tokens, heads, 128), _randn(tokens, heads), _randn(tokens, 32), _randn(tokens, 32)


def keys(tokens: int) -> tuple[torch.Tensor, ...]:
    cache = _randn(PAGES, PAGE_SIZE, 128).to(torch.float8_e4m3fn), _randn(PAGES, PAGE_SIZE).float()
    return _randn(tokens, 128), _randn(128), _randn(128), _randn(tokens, 32), _randn(tokens, 32), *cache, _slots(tokens)


def latents(tokens: int, width: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    cache = torch.zeros(PAGES, PAGE_SIZE, width, dtype=dtype, device="cuda")
    return _randn(tokens, 512), _randn(tokens, 64), cache, _slots(tokens)


def ours(function: str, inputs: Callable[[], Any], options: dict[str, bool]) -> Callable[[], Any]:
    return partial(getattr(fp8_index, function), *inputs(), **options)


def compiled(function: str, inputs: Callable[[], Any], options: dict[str, bool]) -> Callable[[], Any]:
    torch.compiler.reset()
    return partial(torch.compile(getattr(reference, function), fullgraph=True, dynamic=False), *inputs(), **options)


def beside_compiled(tokens: int) -> list[Case]:
    calls: list[tuple[str, str, Callable[[], Any], dict[str, bool]]] = []
    for model, (heads, options) in MODELS.items():
        calls.append(("prepare_queries", model, partial(queries, tokens, heads), options))
        calls.append(("prepare_keys", model, partial(keys, tokens), options))
    calls.append(("write_latent_cache", "FP8", partial(latents, tokens, 656, torch.uint8), {}))
    calls.append(("write_latent_cache", "bf16", partial(latents, tokens, 576, torch.bfloat16), {}))
    return [
        Case(f"{function}, {form}, {tokens} tokens", contender, partial(prepare, function, inputs, options))
        for function, form, inputs, options in calls
        for contender, prepare in ((benchmark.OURS, ours), ("torch.compile", compiled))
    ]


def cases() -> list[Case]:
    return [*(replace(case, timer=replay_ms) for case in beside_compiled(64)), *beside_compiled(8192)]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "prepare")
