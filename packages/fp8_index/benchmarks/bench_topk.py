"""Times `topk` beside `torch.topk`, and `fp8_index_topk` beside DeepGEMM followed by it, in ms for k = 2048."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bench
import topk_workloads as selections
import torch
import workloads
from topk_workloads import K, Selection
from workloads import Workload

from fp8_index import fp8_index_topk
from kernel_shared import benchmark, gpu_ms
from kernel_shared.measure import Case
from kernel_shared.timing import replay_ms


def torch_topk(selection: Selection) -> Callable[[], Any]:
    return partial(torch.topk, selection.scores(), K, sorted=False)


def fused(workload: Workload, skip_short_rows: bool = False) -> Callable[[], Any]:
    inputs = workload.inputs()
    return partial(fp8_index_topk, *inputs, K, max_q_seqlen=max(workload.q_lens), skip_short_rows=skip_short_rows)


def deep_gemm_then_torch(workload: Workload) -> Callable[[], Any]:
    """The tails stay unwritten. A real caller would also pay to hide them from `torch.topk`."""
    score = (bench.deep_gemm_paged if max(workload.q_lens) <= 2 else bench.deep_gemm_flat)(workload)
    return lambda: torch.topk(score(), K, sorted=False)


def cases() -> list[Case]:
    result = []
    for selection in vars(selections).values():
        if isinstance(selection, Selection):
            for name, prepare in ((benchmark.OURS, selections.ours), ("torch.topk", torch_topk)):
                result.append(Case(selection.name, name, partial(prepare, selection), selection.timer))
    for workload in (
        workloads.DECODE,
        workloads.SHORT_DECODE,
        workloads.TWO_QUERIES,
        workloads.SINGLE,
        workloads.LONG_PREFILL,
        workloads.SQUARE_PREFILL,
    ):
        case = partial(Case, f"fp8_index_topk, {workload.name}", timer=gpu_ms)
        if workload is workloads.SINGLE:
            case = partial(case, timer=replay_ms)
        result.append(case(benchmark.OURS, partial(fused, workload)))
        if workload is workloads.SQUARE_PREFILL:
            result.append(case("ours, skip_short_rows", partial(fused, workload, skip_short_rows=True)))
        result.append(case("DeepGEMM, torch.topk", partial(deep_gemm_then_torch, workload)))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "topk")
