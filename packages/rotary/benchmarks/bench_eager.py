"""Times small rotations beside lmdeploy's and Liger's, in an eager loop and on the GPU alone. Times are in us."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench import liger, lmdeploy, norm_then_liger
from torch import Tensor
from workloads import SMALL, ours

from kernel_shared import benchmark
from kernel_shared.measure import Case
from rotary import apply_rotary_pos_emb, rms_norm_rotary


def with_backward(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """Every input gets a gradient but the last two, which are the tables."""
    leaves = [x.requires_grad_() for x in inputs[:-2]]
    grad_outputs = [torch.randn_like(x) for x in leaves[:2]]
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad_outputs)


def ours_with_backward() -> Callable[[], Any]:
    return with_backward(apply_rotary_pos_emb, SMALL.inputs())


def liger_with_backward() -> Callable[[], Any]:
    """Its transposes are made outside the timed call."""
    from liger_kernel.ops.rope import LigerRopeFunction

    q, k, cos, sin = SMALL.inputs()
    return with_backward(LigerRopeFunction.apply, (q.transpose(1, 2), k.transpose(1, 2), cos, sin))


def norm_with_backward(function: Callable[..., Any]) -> Callable[[], Any]:
    return with_backward(function, SMALL.norm_inputs())


def cases() -> list[Case]:
    contenders = ((benchmark.OURS, ours), ("lmdeploy", lmdeploy), ("Liger", liger))
    forms = (SMALL._replace(call="in place"), SMALL._replace(call="positions"), SMALL._replace(call="norm"))
    training, norm_training = f"{SMALL}, with backward", f"{SMALL}, norm, with backward"
    return benchmark.eager_and_gpu(
        [
            *(Case(str(SMALL), name, partial(prepare, SMALL)) for name, prepare in contenders),
            *(Case(str(workload), benchmark.OURS, partial(ours, workload)) for workload in forms),
            Case(training, benchmark.OURS, ours_with_backward),
            Case(training, "Liger", liger_with_backward),
            Case(norm_training, benchmark.OURS, partial(norm_with_backward, rms_norm_rotary), compare=True),
            Case(norm_training, "rms_norm, then Liger", partial(norm_with_backward, norm_then_liger), compare=True),
        ]
    )


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "eager")
