"""Times a decoding step beside fla's, and beside a copy that moves as many bytes. Times are in ms.

The copy's ratio to ours is our share of copy speed.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from decode_workloads import WORKLOADS, ours

from kernel_shared import benchmark
from kernel_shared.decoding import Requests
from kernel_shared.measure import Case
from kernel_shared.serving_workloads import copy


def fla(requests: Requests) -> Callable[[], Any]:
    """fla takes packed caches. Packing them is not timed."""
    from fla.ops.attn.decoding import attn_decoding_one_step

    q, *caches = itemgetter("q", "k_cache", "v_cache", "g_cache")(requests.arguments("cuda"))
    packed = []
    while caches:  # Frees each cache once it is packed.
        packed.append(torch.cat([row[:n] for row, n in zip(caches.pop(0), requests.lengths, strict=True)])[None])
    cu_seqlens = torch.tensor([0, *requests.lengths], device="cuda").cumsum(0).int()
    return lambda: attn_decoding_one_step(q.transpose(0, 1), *packed, cu_seqlens=cu_seqlens).transpose(0, 1)


def cases() -> list[Case]:
    return [
        Case(str(requests), name, partial(prepare, requests), compare=prepare is not copy)
        for requests in WORKLOADS
        for name, prepare in ((benchmark.OURS, ours), ("copy", copy), ("fla", fla))
    ]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "decode")
