"""The steps on a paged cache that both attention packages time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .decoding import Requests

_llama = partial(Requests, heads=(32, 8), sizes=(128, 128), dtype=torch.bfloat16)

BATCH, ONE_LONG, ONE_SHORT = _llama([8192] * 32), _llama([131072]), _llama([8192])
ONE_KEY_HEAD = _llama([8192] * 64, heads=(32, 1))
STEPS = [
    *[BATCH._replace(queries=queries, page_size=page_size) for queries in (1, 4) for page_size in (16, 64)],
    ONE_LONG,
    ONE_KEY_HEAD,
    ONE_SHORT,
    _llama(range(64, 8193, 32), [1, 1, 3] * 85),
]
CHUNKS = [
    _llama([8192] * 2, 4096),
    _llama([8192] * 2, 4096, page_size=128),
    _llama([16384], 512),
    _llama([32768], 128),
    _llama([512] * 16, 512),
]


def copy(requests: Requests) -> Callable[[], Any]:
    """Moves as many bytes as the live part of the caches holds."""
    source = torch.zeros(requests.live_bytes() // 2, device="cuda", dtype=torch.uint8)  # It is read and written.
    return partial(torch.empty_like(source).copy_, source)
