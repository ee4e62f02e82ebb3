"""Times the rotation beside lmdeploy's, Liger's and a plain copy. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from workloads import FORMS, LARGE, NORM, NORM_BACKWARD, Workload, ours, with_norm

from kernel_shared import benchmark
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
    # In place, only the features that rotate are read and written.
    return torch.cat([x[..., : workload.rotated if workload.call == "positions" else None] for x in (q, k)], -2).clone


def norm_then_liger(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    from liger_kernel.ops.rope import LigerRopeFunction

    q, k = (rms_norm(x, weight.shape, weight, 1e-6).transpose(1, 2) for x, weight in ((q, q_weight), (k, k_weight)))
    return [x.transpose(1, 2) for x in LigerRopeFunction.apply(q, k, cos, sin)]


def norm_then_formula(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    results = []
    for x, weight in ((q, q_weight), (k, k_weight)):
        x = rms_norm(x, weight.shape, weight, 1e-6)
        first, second = x.chunk(2, -1)
        results.append(x * cos[:, :, None] + torch.cat((-second, first), -1) * sin[:, :, None])
    return results


def compiled_norm(workload: Workload) -> Callable[[], Any]:
    return with_norm(torch.compile(norm_then_formula, fullgraph=True, dynamic=False), workload)


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        result += [
            Case(str(workload), benchmark.OURS, partial(ours, workload), compare=True),
            Case(str(workload), "lmdeploy", partial(lmdeploy, workload), compare=True),
            Case(str(workload), "Liger", partial(liger, workload)),
            Case(str(workload), "copy", partial(copy, workload)),
        ]
    for workload in FORMS:
        result += [
            Case(str(workload), benchmark.OURS, partial(ours, workload)),
            Case(str(workload), "copy", partial(copy, workload)),
        ]
    result += [
        Case(str(NORM), benchmark.OURS, partial(ours, NORM), compare=True),
        Case(str(NORM), "rms_norm, then Liger", partial(with_norm, norm_then_liger, NORM), compare=True),
        Case(str(NORM), "torch.compile", partial(compiled_norm, NORM), compare=True),
        Case(str(NORM), "copy", partial(copy, NORM)),
        Case(str(NORM_BACKWARD), benchmark.OURS, partial(ours, NORM_BACKWARD)),
        Case(str(NORM_BACKWARD), "rms_norm, then Liger", partial(with_norm, norm_then_liger, NORM_BACKWARD)),
    ]
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
