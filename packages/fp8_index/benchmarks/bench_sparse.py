"""Times sparse attention beside FlashMLA, and the indexer's loss beside `torch.compile`. Times are in ms.

FlashMLA is the file `_flashmla_C.abi3.so` of vLLM 0.26, in a folder `vllm` on the path. It has no backward pass.
"""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sparse_workloads import (
    DECODING,
    PREFILL,
    SCALE,
    Layer,
    draw_layers,
    forward,
    forward_and_backward,
    target_and_loss,
)

from fp8_index import reference
from kernel_shared import benchmark, gpu_ms
from kernel_shared.measure import Case

_FEW_REPEATS = partial(gpu_ms, repeats=5)


def flash_mla(layer: Layer) -> Callable[[], Any]:
    """It needs 64 or 128 heads. Padding them, and its schedule for decoding, are outside its time."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(name="vllm")
    torch.ops.load_library(Path(next(iter(spec.submodule_search_locations)), "_flashmla_C.abi3.so"))
    (q, kv, indices), operators = layer.inputs(), torch.ops._flashmla_C
    q, indices = torch.nn.functional.pad(q, (0, 0, 0, -layer.heads % 64)), indices[:, None]
    if not layer.decoding:
        return partial(operators.sparse_prefill_fwd, q, kv[:, None], indices, SCALE, 512, None, None, None)
    decode = partial(operators.sparse_decode_fwd, q[:, None], kv, indices, None, None)
    others = (None, None, None, 512, SCALE, None)
    return partial(decode, *decode(None, None, *others)[-2:], *others)


def beside_flash_mla(layer: Layer) -> list[Case]:
    def unpadded(results: Sequence[torch.Tensor]) -> torch.Tensor:
        return results[0].flatten(0, -3)[:, : layer.heads]

    return [
        Case(str(layer), benchmark.OURS, partial(forward, layer), compare=True),
        Case(str(layer), "FlashMLA", partial(flash_mla, layer), compare=True, comparable=unpadded),
    ]


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def cases() -> list[Case]:
    result = [case for layer in PREFILL + DECODING for case in beside_flash_mla(layer)]
    for layer in PREFILL[:2]:
        ours = Case(f"{layer}, with backward", benchmark.OURS, partial(forward_and_backward, layer), _FEW_REPEATS)
        result += [ours, replace(ours, contender="deterministic", context=deterministic)]
    layer, longer = PREFILL[0], PREFILL[1]._replace(queries=10 * PREFILL[1].queries)
    compiled = partial(target_and_loss, layer, reference, torch.compile)
    for label, timer in (("", _FEW_REPEATS), (", peak MiB", benchmark.peak_mib)):
        workload = f"{layer}, target and loss with gradients{label}"
        result += [
            Case(workload, benchmark.OURS, partial(target_and_loss, layer), timer, precompile=not label),
            Case(workload, "torch.compile", compiled, timer, precompile=False),
        ]
        result += [
            Case(f"{longer}, {name}{label}", benchmark.OURS, partial(prepare, longer), timer, precompile=False)
            for name, prepare in (
                ("with backward", forward_and_backward),
                ("target and loss with gradients", target_and_loss),
            )
        ]
    return result


def drawn(seed: int, count: int) -> list[Case]:
    """Times are in us."""
    calls = [case for layer in draw_layers(seed, count) for case in beside_flash_mla(layer)]
    return benchmark.eager_and_gpu(calls, seconds=0.2)


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "sparse", draw=drawn, summarize=True)
