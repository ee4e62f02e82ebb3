"""Times whole training steps in transformers, patched and not, in an eager loop. Times are in ms."""

from pathlib import Path

import torch

from kernel_shared import benchmark, models
from kernel_shared.measure import Case, import_before_forking
from rotary.integrations.transformers import patch

WORKLOADS = [
    models.Training("Qwen3-0.6B", models.qwen3, 8, 512, padded=False),
    models.Training("Qwen3-0.6B", models.qwen3, 4, 4096, padded=False),
]


def adopt(model: torch.nn.Module) -> None:
    report = patch(model)
    if report.left_alone or not report.patched:
        raise RuntimeError(str(report))


def cases() -> list[Case]:
    return [case for workload in WORKLOADS for case in workload.cases(adopt, "transformers")]


if __name__ == "__main__":
    import_before_forking(models.QWEN3_MODULE)
    benchmark.main(cases(), Path(__file__).parent / "results" / "training")
