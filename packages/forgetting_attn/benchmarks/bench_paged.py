"""Times steps on a paged cache: as `padded_attn`'s script of this name does, and with forgotten keys skipped.

Times are in ms. The copy's ratio to ours is our share of copy speed.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from forgetting_attn import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn
from kernel_shared import benchmark
from kernel_shared.decoding import Requests
from kernel_shared.measure import Case
from kernel_shared.serving_workloads import CHUNKS, ONE_LONG, STEPS, copy

SLOW_GATES, FAST_GATES = (-0.001, 0.0), (-0.1, -0.01)
LOGIT_BOUND = 128**0.5
"""That of QK-norm. The random keys stay well within it."""


def ours(requests: Requests) -> Callable[[], Any]:
    return partial(forgetting_attn_decode, **requests.arguments("cuda"))


def unpaged(requests: Requests) -> Callable[[], Any]:
    step = requests._replace(page_size=None).arguments("cuda")
    return partial(parallel_forgetting_attn, step["q"], step["k_cache"], step["v_cache"], step["g_cache"], prune_tol=0)


def skipping(requests: Requests, *, counts_each_step: bool) -> Callable[[], Any]:
    step = requests.arguments("cuda")
    of_gates = step["g_cache"], step["cache_seqlens"], LOGIT_BOUND, requests.heads[1]
    count = partial(count_forgotten, *of_gates, block_table=step["block_table"])
    starts = count()
    return lambda: forgetting_attn_decode(**step, seq_start=count() if counts_each_step else starts)


def cases() -> list[Case]:
    result = [
        Case(str(requests), name, partial(prepare, requests._replace(gates=SLOW_GATES)))
        for workloads, peer in ((STEPS, copy), (CHUNKS, unpaged))
        for requests in workloads
        for name, prepare in ((benchmark.OURS, ours), (peer.__name__, peer))
    ]
    for requests in (ONE_LONG._replace(gates=FAST_GATES), ONE_LONG._replace(lengths=[2**20], gates=FAST_GATES)):
        for label, each_step in (("counted earlier", False), ("counted each step", True)):
            workload = f"{requests}, fast gates, {label}"
            result += [
                Case(workload, benchmark.OURS, partial(skipping, requests, counts_each_step=each_step), compare=True),
                Case(workload, "every key", partial(ours, requests), compare=True),
            ]
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "paged")
