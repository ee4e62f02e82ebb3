"""Times whole training steps in transformers, patched and not, in an eager loop and in GPU time. Times are in ms."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from kernel_shared import benchmark, models
from kernel_shared.measure import Case, import_before_forking
from kernel_shared.timing import busy_ms
from rotary.integrations.transformers import patch

WORKLOADS = [
    models.Training("Qwen3-0.6B", models.qwen3, 1, 128, padded=False),
    models.Training("Qwen3-0.6B", models.qwen3, 8, 512, padded=False),
    models.Training("Qwen3-0.6B", models.qwen3, 4, 4096, padded=False),
]


def adopt(model: torch.nn.Module, fuse_norm: bool = False) -> None:
    report = patch(model, fuse_norm=fuse_norm)
    if report.left_alone or not report.patched:
        raise RuntimeError(str(report))


def cases() -> list[Case]:
    result = []
    for workload in WORKLOADS:
        ours, unpatched = workload.cases(adopt, "transformers")
        fused = workload.cases(partial(adopt, fuse_norm=True), "transformers")[0]
        eager = [ours, unpatched, replace(fused, contender="ours, fuse_norm")]
        label = ours.workload.replace("eager loop", "GPU time")
        result += eager + [replace(case, workload=label, timer=busy_ms, precompile=False) for case in eager]
    return result


if __name__ == "__main__":
    import_before_forking(models.QWEN3_MODULE)
    benchmark.main(cases(), Path(__file__).parent / "results" / "training")
