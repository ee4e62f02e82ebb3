"""The scores that the top-k's benchmark and tuner select from: those of a batch in `workloads.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import workloads
from torch import Tensor
from workloads import Workload

from fp8_index import fp8_index, topk
from kernel_shared import gpu_ms
from kernel_shared.timing import replay_ms

K = 2048


class Selection(NamedTuple):
    name: str
    batch: Workload
    timer: Callable[[Callable[[], Any]], float] = gpu_ms
    change: Callable[[Tensor], Tensor] = torch.clone

    def scores(self) -> Tensor:
        """With `-inf` in the tails, for a top-k that takes no lengths."""
        return self.change(fp8_index(*self.batch.inputs(), max(self.batch.q_lens), causal=True))


def ours(selection: Selection) -> Callable[[], Any]:
    return partial(topk, selection.scores(), K, selection.batch.seen())


def _clustered(scores: Tensor) -> Tensor:
    return 1 + scores.argsort(1).float() * 2.0**-23


MANY_LONG = Selection("topk: 4096 rows of 32768", workloads.LONG_PREFILL)
MANY_CAUSAL = Selection("topk: 8192 causal rows of up to 8192", workloads.SQUARE_PREFILL)
FEW_LONG = Selection("topk: 64 rows of 32768", workloads.DECODE)
FEW_SHORT = Selection("topk: 256 rows of 8192", workloads.SHORT_DECODE)
RAGGED = Selection("topk: 1 row of 131072 among 63 of 1024", workloads.RAGGED)
SINGLE = Selection("topk: 1 row of 131072 (graph replay, warm L2)", workloads.SINGLE, replay_ms)
MILLION = Selection("topk: 1 row of 1048576 (graph replay, warm L2)", workloads.MILLION, replay_ms)
CLUSTERED = Selection("topk: 64 rows of 32768, one float32 step apart", workloads.DECODE, change=_clustered)
TIED = Selection("topk: 64 rows of 32768, rounded to bf16", workloads.DECODE, change=lambda x: x.bfloat16().float())
