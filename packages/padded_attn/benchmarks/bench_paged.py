"""Times steps on a paged cache beside a copy that moves as many bytes, and chunks of prompts beside the unpaged kernel.

Times are in ms. The copy's ratio to ours is our share of copy speed.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kernel_shared import benchmark
from kernel_shared.decoding import Requests
from kernel_shared.measure import Case
from kernel_shared.serving_workloads import CHUNKS, STEPS, copy
from padded_attn import padded_attention, paged_attention


def ours(requests: Requests) -> Callable[[], Any]:
    return partial(paged_attention, **requests.arguments("cuda"))


def unpaged(requests: Requests) -> Callable[[], Any]:
    step = requests._replace(page_size=None).arguments("cuda")
    return partial(padded_attention, step["q"], step["k_cache"], step["v_cache"], causal=True)


def cases() -> list[Case]:
    return [
        Case(str(requests), name, partial(prepare, requests))
        for workloads, peer in ((STEPS, copy), (CHUNKS, unpaged))
        for requests in workloads
        for name, prepare in ((benchmark.OURS, ours), (peer.__name__, peer))
    ]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "paged")
