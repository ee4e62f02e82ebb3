"""Times whole training steps in transformers, with the kernel and with `sdpa`, in an eager loop. Times are in ms."""

from pathlib import Path
from typing import Any

from kernel_shared import benchmark, models
from kernel_shared.measure import Case, import_before_forking
from padded_attn.integrations.transformers import register

WORKLOADS = [
    models.Training("Qwen3-0.6B", models.qwen3, 8, 512, padded=True),
    models.Training("Qwen3-0.6B", models.qwen3, 4, 4096, padded=True),
    models.Training("BERT-base", models.bert, 32, 256, padded=True),
]


def adopt(model: Any) -> None:
    name = register()
    model.set_attn_implementation(name)
    if model.config._attn_implementation != name:  # transformers only warns.
        raise RuntimeError(f"{type(model).__name__} kept its own attention")


def cases() -> list[Case]:
    return [case for workload in WORKLOADS for case in workload.cases(adopt, "sdpa")]


if __name__ == "__main__":
    import_before_forking(models.QWEN3_MODULE, models.BERT_MODULE)
    benchmark.main(cases(), Path(__file__).parent / "results" / "training")
