"""What the launches of one pass have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.config import RESIDENT_TOKENS, Pipeline, Problem, Tiles, gives_dq
from .._common.attention.launch import as_schedule, launch_attention
from .._common.attention.logits import LogitOptions
from .._common.attention.work import KernelName, count_splits
from .._common.recorder import Recorder
from . import tuning
from .kernels.walk import Sizes
from .workspace import Workspace, as_mask


class Pass(NamedTuple):
    recorder: Recorder
    problem: Problem
    scale: float
    key_mask: Tensor | None
    query_mask: Tensor | None
    workspace: Workspace | None
    unused: Tensor
    """Any float32 tensor. A kernel is the same with or without splits, lists or a schedule, so needs a pointer."""

    def count_splits(self, name: KernelName, row: Tiles | Pipeline, jobs: int) -> int:
        return count_splits(name, self.problem, row, jobs, masked=self.key_mask is not None)

    def key_lists(self, tile: int) -> Tensor | None:
        if self.key_mask is None:
            return None
        return self.unused.view(torch.int32) if self.workspace is None else self.workspace.key_lists[tile]

    def query_lists(self, tile: int) -> Tensor | None:
        if self.query_mask is None:
            return None
        return self.unused.view(torch.int32) if self.workspace is None else self.workspace.query_lists[tile]

    def launch(self, name: KernelName, row: Tiles | Pipeline, **arguments: Any) -> None:
        _, _, batch, heads, group, queries, keys, *_ = self.problem
        # Without a causal limit, even a whole tile past the last key must be in order.
        causal_offset = keys - queries if self.problem.causal else keys + RESIDENT_TOKENS
        launch_attention(
            self.recorder,
            __package__,
            name,
            self.problem,
            row,
            schedule=as_schedule(None if self.workspace is None else self.workspace.memory, self.unused),
            gated=False,
            key_mask=as_mask(self.key_mask),
            listed=int(self.workspace is not None),
            logit_options=LogitOptions(self.scale),
            **Sizes(batch * heads, heads, group, queries, keys, causal_offset)._asdict(),
            **arguments,
        )


def uses_workspace(problem: Problem, row: Tiles | Pipeline, key_mask: Tensor | None, query_mask: Tensor | None) -> bool:
    """Whether a kernel needs a schedule or tile lists, or gains enough from them to repay their launch."""
    masked_lengths = [n for mask, n in ((key_mask, problem.keys), (query_mask, problem.queries)) if mask is not None]
    if problem.is_brief and not gives_dq(row):
        return max(masked_lengths, default=0) > tuning.LONGEST_UNLISTED
    return isinstance(row, Pipeline) or bool(masked_lengths)
