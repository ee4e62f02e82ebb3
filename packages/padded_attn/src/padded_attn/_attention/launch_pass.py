"""What the launches of one pass have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.attention.config import Pipeline, Problem, Tiles, gives_dq
from .._common.attention.launch import as_schedule, launch_attention
from .._common.attention.logits import LogitOptions
from .._common.attention.work import KernelName, count_splits
from .._common.recorder import Recorder
from . import tuning
from .inputs import Inputs, Options
from .kernels.pattern import Pattern
from .option_arguments import logit_options, offset_and_window
from .workspace import Workspace, as_mask


class Pass(NamedTuple):
    recorder: Recorder
    problem: Problem
    causal_offset: int
    logit_options: LogitOptions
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

    def common_arguments(self) -> dict[str, Any]:
        _, _, batch, heads, group, queries, keys, *_ = self.problem
        tables = (
            (None, None) if self.workspace is None else (self.workspace.query_segments, self.workspace.key_segments)
        )
        return {
            "key_mask": as_mask(self.key_mask),
            "logit_options": self.logit_options,
            "batch_heads": batch * heads,
            "heads": heads,
            "group": group,
            **Pattern(queries, keys, self.causal_offset, self.problem.window, *tables)._asdict(),
        }

    def launch(self, name: KernelName, row: Tiles | Pipeline, **arguments: Any) -> None:
        launch_attention(
            self.recorder,
            __package__,
            name,
            self.problem,
            row,
            schedule=as_schedule(None if self.workspace is None else self.workspace.memory, self.unused),
            gated=False,
            listed=int(self.workspace is not None),
            **self.common_arguments(),
            **arguments,
        )


def begin_pass(
    recorder: Recorder, problem: Problem, inputs: Inputs, options: Options, workspace: Workspace | None, unused: Tensor
) -> Pass:
    causal_offset = offset_and_window(problem.queries, problem.keys, options)[0]
    of_logits = logit_options(recorder, problem, inputs, options)
    return Pass(recorder, problem, causal_offset, of_logits, inputs.key_mask, inputs.query_mask, workspace, unused)


def uses_workspace(problem: Problem, row: Tiles | Pipeline, key_mask: Tensor | None, query_mask: Tensor | None) -> bool:
    """Whether a kernel needs one, or gains enough from a schedule or tile lists to repay their launch."""
    if problem.segmented:
        return True
    masked_lengths = [n for mask, n in ((key_mask, problem.keys), (query_mask, problem.queries)) if mask is not None]
    if problem.is_brief and not gives_dq(row):
        return max(masked_lengths, default=0) > tuning.LONGEST_UNLISTED
    return isinstance(row, Pipeline) or bool(masked_lengths)
