"""Times the rotation beside lmdeploy's, Liger's and a plain copy. Times are in ms unless the name says otherwise."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from workloads import LARGE, SMALL, Workload, ours

from kernel_shared import benchmark, host_us
from kernel_shared.measure import Case
from kernel_shared.peers import lmdeploy_kernels


def lmdeploy(workload: Workload) -> Callable[[], Any]:
    return partial(lmdeploy_kernels("apply_rotary_pos_emb").apply_rotary_pos_emb, *workload.inputs())


def liger(workload: Workload) -> Callable[[], Any]:
    from liger_kernel.ops.rope import LigerRopeFunction

    q, k, cos, sin = workload.inputs()
    # Liger takes [B, H, T, D] views of this layout, and rotates them in place.
    return partial(LigerRopeFunction.apply, q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def copy(workload: Workload) -> Callable[[], Any]:
    q, k, _, _ = workload.inputs()
    return torch.cat((q, k), -2).clone


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        result += [
            Case(str(workload), benchmark.OURS, partial(ours, workload), compare=True),
            Case(str(workload), "lmdeploy", partial(lmdeploy, workload), compare=True),
            Case(str(workload), "Liger", partial(liger, workload)),
            Case(str(workload), "copy", partial(copy, workload)),
        ]
    for name, prepare in ((benchmark.OURS, ours), ("lmdeploy", lmdeploy), ("Liger", liger)):
        result.append(Case(f"{SMALL}, host time in us", name, partial(prepare, SMALL), host_us))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
