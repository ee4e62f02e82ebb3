"""Times the softmax beside `torch.compile` and a plain copy. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from workloads import LARGE, Softmax, Workload, forward, forward_and_backward

from fused_softmax import fused_softmax
from kernel_shared import benchmark
from kernel_shared.measure import Case


def eager(logits: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    return (logits + bias).masked_fill(mask[:, :, None, None] == 0, -torch.inf).softmax(-1)


def compiled(timed: Callable[[Softmax, Workload], Callable[[], Any]], workload: Workload) -> Callable[[], Any]:
    # After a few shapes Dynamo would stop compiling the function.
    torch.compiler.reset()
    return timed(torch.compile(eager, fullgraph=True, dynamic=False), workload)


def copy(passes: int, workload: Workload) -> Callable[[], Any]:
    """Move as many bytes as `passes` reads or writes of the logits."""
    logits, _, _ = workload.inputs()
    return logits.new_empty(logits.numel() * passes // 2).normal_().clone


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        for name, timed, passes in (("forward", forward, 2), ("with backward", forward_and_backward, 5)):
            label = f"{workload}, {name}"
            result += [
                Case(label, benchmark.OURS, partial(timed, fused_softmax, workload), compare=True),
                Case(label, "torch.compile", partial(compiled, timed, workload), compare=True),
                Case(label, "copy", partial(copy, passes, workload)),
            ]
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
