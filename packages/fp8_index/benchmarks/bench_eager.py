"""Times a small decoding step's calls beside their peers, in an eager loop and on the GPU alone. Times are in us."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bench
import bench_prepare
import bench_sparse
import bench_topk
import topk_workloads
import torch
from sparse_workloads import Layer
from torch import Tensor
from workloads import HEAD_SIZE, PAGE_SIZE, SMALL, Comparable, Workload, ours

from fp8_index import write_cache
from kernel_shared import benchmark
from kernel_shared.measure import Case

# SMALL has fewer than k keys, which would leave nothing to select.
SELECTING = Workload("decode: 4 requests, 8192 keys", (1,) * 4, (8192,) * 4)
SELECTION = topk_workloads.Selection("topk: 4 rows of 8192", SELECTING)
NEW_KEYS, PAGES = 4, 64


def write_cache_in_torch(k: Tensor, k_cache: Tensor, k_s_cache: Tensor, slots: Tensor) -> None:
    """Unlike ours, it cannot skip a slot."""
    keys = k.float()
    scales = keys.abs().amax(1).clamp(min=1e-4) / 448
    values = (keys / scales[:, None]).to(k_cache.dtype)
    k_cache.view(torch.uint8).flatten(0, 1).index_copy_(0, slots, values.view(torch.uint8))
    k_s_cache.flatten().index_copy_(0, slots, scales)


def writing(write: Callable[[Tensor, Tensor, Tensor, Tensor], None]) -> Callable[[], Any]:
    k = torch.randn(NEW_KEYS, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    k_cache = torch.empty(PAGES, PAGE_SIZE, HEAD_SIZE, device="cuda", dtype=torch.float8_e4m3fn)
    k_s_cache = torch.empty(PAGES, PAGE_SIZE, device="cuda")
    return partial(write, k, k_cache, k_s_cache, torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:NEW_KEYS])


def cases() -> list[Case]:
    scorers = ((benchmark.OURS, ours), ("lmdeploy", bench.lmdeploy), ("DeepGEMM", bench.deep_gemm_paged))
    fused, written = f"fp8_index_topk, {SELECTING.name}", f"write_cache: {NEW_KEYS} keys"
    return benchmark.eager_and_gpu(
        [
            *(Case(SMALL.name, name, partial(Comparable, prepare, SMALL), compare=True) for name, prepare in scorers),
            Case(fused, benchmark.OURS, partial(bench_topk.fused, SELECTING)),
            Case(fused, "DeepGEMM, torch.topk", partial(bench_topk.deep_gemm_then_torch, SELECTING)),
            Case(SELECTION.name, benchmark.OURS, partial(topk_workloads.ours, SELECTION)),
            Case(SELECTION.name, "torch.topk", partial(bench_topk.torch_topk, SELECTION), precompile=False),
            Case(written, benchmark.OURS, partial(writing, write_cache)),
            Case(written, "PyTorch", partial(writing, write_cache_in_torch), precompile=False),
            *(case for case in bench_prepare.beside_compiled(NEW_KEYS) if re.search("DeepSeek|FP8", case.workload)),
            *bench_sparse.beside_flash_mla(Layer(NEW_KEYS, 64, 8192, decoding=True)),
        ]
    )


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "eager")
