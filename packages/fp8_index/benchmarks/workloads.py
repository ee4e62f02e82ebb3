"""The batches that the benchmark and the tuner time: pages of 64 in shuffled order, heads of 128, causal."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_index import fp8_index

PAGE_SIZE = 64
HEAD_SIZE = 128
DEVICE = "cuda"


class Inputs(NamedTuple):
    q: Tensor
    q_s: Tensor
    k_cache: Tensor
    k_s_cache: Tensor
    cu_seqlen_q: Tensor
    k_seqlens: Tensor
    block_offset: Tensor


class Workload(NamedTuple):
    name: str
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]
    heads: int = 64
    width: int | None = None
    """`max_k_seqlen`, if not the longest request's."""

    def inputs(self) -> Inputs:
        page_counts = [-(-k_len // PAGE_SIZE) for k_len in self.k_lens]
        rows, pages = sum(self.q_lens), sum(page_counts)
        page_ids = torch.randperm(pages, dtype=torch.int32).split(page_counts)
        return Inputs(
            _random_fp8(rows, self.heads, HEAD_SIZE),
            torch.randn(rows, self.heads, device=DEVICE),
            _random_fp8(pages, PAGE_SIZE, HEAD_SIZE),
            torch.rand(pages, PAGE_SIZE, device=DEVICE),
            torch.tensor([0, *itertools.accumulate(self.q_lens)], dtype=torch.int32, device=DEVICE),
            torch.tensor(self.k_lens, dtype=torch.int32, device=DEVICE),
            torch.nn.utils.rnn.pad_sequence(list(page_ids), batch_first=True).to(DEVICE),
        )

    def seen(self) -> Tensor:
        """How many keys each row sees."""
        lengths = zip(self.q_lens, self.k_lens, strict=True)
        counts = [count for q_len, k_len in lengths for count in range(k_len - q_len + 1, k_len + 1)]
        return torch.tensor(counts, dtype=torch.int32, device=DEVICE)

    def bind(self, function: Callable[..., Any]) -> Callable[[], Any]:
        """A call of a function with `fp8_index`'s signature, which leaves the tails unwritten."""
        width = self.width or max(self.k_lens)
        return partial(function, *self.inputs(), max(self.q_lens), width, causal=True, trim_causal_tail=True)


def _random_fp8(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).to(torch.float8_e4m3fn)


DECODE = Workload("decode: 64 requests, 32768 keys", (1,) * 64, (32768,) * 64)
SHORT_DECODE = Workload("decode: 256 requests, 8192 keys", (1,) * 256, (8192,) * 256)
TWO_QUERIES = Workload("two queries each: 64 requests, 32768 keys", (2,) * 64, (32768,) * 64)
FOUR_QUERIES = Workload("four queries each: 64 requests, 32768 keys", (4,) * 64, (32768,) * 64)
SINGLE = Workload("decode: 1 request, 131072 keys (graph replay, warm L2)", (1,), (131072,))
LONG_PREFILL = Workload("prefill: 4096 queries, 32768 keys", (4096,), (32768,))
SQUARE_PREFILL = Workload("prefill: 8192 queries, 8192 keys", (8192,), (8192,))
EIGHT_QUERIES = Workload("eight queries each: 64 requests, 32768 keys", (8,) * 64, (32768,) * 64)
SPECULATIVE = Workload("1 to 8 queries each: 64 requests, 32768 keys", tuple(range(1, 9)) * 8, (32768,) * 64)
RAGGED = Workload("ragged decode: 1 request of 131072 keys, 63 of 1024", (1,) * 64, (131072,) + (1024,) * 63)
MIXED = Workload("mixed: 1024 queries of a prefill and 63 decodes, 32768 keys", (1024,) + (1,) * 63, (32768,) * 64)
GENEROUS = SHORT_DECODE._replace(name="decode: 256 requests, 8192 keys, max_k_seqlen 163840", width=163840)
DECODE_32_HEADS = DECODE._replace(name="decode, 32 heads: 64 requests, 32768 keys", heads=32)
DECODE_16_HEADS = DECODE._replace(name="decode, 16 heads: 64 requests, 32768 keys", heads=16)
PREFILL_32_HEADS = LONG_PREFILL._replace(name="prefill, 32 heads: 4096 queries, 32768 keys", heads=32)
PREFILL_16_HEADS = LONG_PREFILL._replace(name="prefill, 16 heads: 4096 queries, 32768 keys", heads=16)
MILLION = Workload("decode: 1 request, 1048576 keys", (1,), (1 << 20,))
SMALL = Workload("decode: 4 requests, 1024 keys", (1,) * 4, (1024,) * 4)


def ours(workload: Workload) -> Callable[[], Any]:
    return workload.bind(fp8_index)


class Comparable:
    """A call whose first result has its unwritten tails zeroed, so that it can be compared.

    A measurement compares the first result only, and its timer warms up after that, so the zeroing is never timed.
    """

    def __init__(self, prepare: Callable[[Workload], Callable[[], Any]], workload: Workload) -> None:
        self._call = prepare(workload)
        self._seen: Tensor | None = workload.seen()

    def __call__(self) -> Tensor:
        scores = self._call()
        seen, self._seen = self._seen, None
        if seen is None:
            return scores
        return scores.where(torch.arange(scores.shape[1], device=scores.device) < seen[:, None], 0.0)
