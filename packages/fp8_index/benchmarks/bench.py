"""Times the scoring beside lmdeploy's and DeepGEMM's. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import workloads
from workloads import HEAD_SIZE, PAGE_SIZE, Comparable, Workload, ours

from fp8_index import fp8_index, prepare_schedule
from kernel_shared import benchmark, gpu_ms
from kernel_shared.measure import Case
from kernel_shared.peers import lmdeploy_kernels
from kernel_shared.timing import replay_ms

_MOST_DECODED_QUERIES = 8


def ours_on_schedule(workload: Workload) -> Callable[[], Any]:
    """The schedule is made outside the timed call, as DeepGEMM's is."""
    inputs, queries = workload.inputs(), max(workload.q_lens)
    schedule = prepare_schedule(inputs.cu_seqlen_q, inputs.k_seqlens, workload.heads, queries)
    options = {"causal": True, "trim_causal_tail": True, "schedule": schedule}
    return partial(fp8_index, *inputs, queries, workload.width or max(workload.k_lens), **options)


def lmdeploy(workload: Workload) -> Callable[[], Any]:
    return workload.bind(lmdeploy_kernels("ds_index").fp8_index)


def deep_gemm_paged(workload: Workload) -> Callable[[], Any]:
    """Its schedule is made outside the timed call, since an engine shares one between all layers."""
    import deep_gemm

    inputs = workload.inputs()
    requests = len(workload.q_lens)
    parts = [part.view(torch.uint8).flatten(1) for part in (inputs.k_cache, inputs.k_s_cache)]
    cache = torch.cat(parts, 1).view(-1, PAGE_SIZE, 1, HEAD_SIZE + 4)
    q, seen, table = inputs.q.unflatten(0, (requests, -1)), workload.seen().view(requests, -1), inputs.block_offset
    if q.shape[1] > 2:
        # On Hopper it takes two queries per request, so each pair goes as a request of its own.
        table = table.repeat_interleave(q.shape[1] // 2, 0)
        q, seen = inputs.q.unflatten(0, (-1, 2)), seen.view(-1, 2)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(seen, PAGE_SIZE, deep_gemm.get_num_sms())
    arguments = (q, cache, inputs.q_s, seen, table, schedule, workload.width or max(workload.k_lens))
    return partial(deep_gemm.fp8_paged_mqa_logits, *arguments, clean_logits=False)


def deep_gemm_flat(workload: Workload) -> Callable[[], Any]:
    """Its prefill reads flat keys. They are gathered from the one request's pages outside the timed call."""
    import deep_gemm

    inputs = workload.inputs()
    pages = inputs.block_offset[0].long()
    keys = (inputs.k_cache[pages].flatten(0, 1), inputs.k_s_cache[pages].flatten())
    seen = workload.seen()
    return partial(
        deep_gemm.fp8_mqa_logits, inputs.q, keys, inputs.q_s, torch.zeros_like(seen), seen, clean_logits=False
    )


def cases() -> list[Case]:
    result = []
    runs: list[
        tuple[Workload, Callable[[Workload], Callable[[], Any]] | None, Callable[[Callable[[], Any]], float]]
    ] = [
        (workloads.DECODE, deep_gemm_paged, gpu_ms),
        (workloads.SHORT_DECODE, deep_gemm_paged, gpu_ms),
        (workloads.TWO_QUERIES, deep_gemm_paged, gpu_ms),
        (workloads.SINGLE, deep_gemm_paged, replay_ms),
        (workloads.LONG_PREFILL, deep_gemm_flat, gpu_ms),
        (workloads.SQUARE_PREFILL, deep_gemm_flat, gpu_ms),
        (workloads.RAGGED, deep_gemm_paged, gpu_ms),
        (workloads.GENEROUS, deep_gemm_paged, gpu_ms),
        (workloads.FOUR_QUERIES, deep_gemm_paged, gpu_ms),
        (workloads.EIGHT_QUERIES, deep_gemm_paged, gpu_ms),
        (workloads.DECODE_32_HEADS, deep_gemm_paged, gpu_ms),
        (workloads.PREFILL_32_HEADS, deep_gemm_flat, gpu_ms),
        # No single call of DeepGEMM's takes these.
        (workloads.SPECULATIVE, None, gpu_ms),
        (workloads.MIXED, None, gpu_ms),
        (workloads.DECODE_16_HEADS, None, gpu_ms),
        (workloads.PREFILL_16_HEADS, None, gpu_ms),
    ]
    for workload, deep_gemm, timer in runs:
        on_schedule = ours_on_schedule if max(workload.q_lens) <= _MOST_DECODED_QUERIES else None
        for name, prepare in (
            (benchmark.OURS, ours),
            ("ours, prepared schedule", on_schedule),
            ("lmdeploy", lmdeploy),
            ("DeepGEMM", deep_gemm),
        ):
            if prepare is not None:
                result.append(Case(workload.name, name, partial(Comparable, prepare, workload), timer, compare=True))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
