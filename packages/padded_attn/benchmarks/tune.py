"""Times candidate rows for `_attention/tuning.py`. A backward row's time includes the other backward kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import workloads
from workloads import Workload, forward, ours

from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case
from padded_attn._attention import tuning
from padded_attn._common.attention.config import Pipeline, Tiles

LONG_64, LONG_256 = workloads.HEAD_SIZES[0], workloads.HEAD_SIZES[-1]
FORWARD_64: list[Tiles | Pipeline] = [
    Pipeline(128, 4, 4, in_registers=True, optimistic=True),
    Pipeline(64, 8, 8, 2, in_registers=True, optimistic=True),
    Pipeline(64, 3, 3, 2, 104, optimistic=True, programs=2),
    Tiles(128, 64, 4, 3, tma=True),
]
FORWARD_128: list[Tiles | Pipeline] = [Pipeline(64, 4, 4, 2, optimistic=True), Tiles(128, 128, 8, 3, tma=True)]
BACKWARD_64: list[Tiles | Pipeline] = [Pipeline(128, 4, 4, 2), Pipeline(64, 6, 6, in_registers=True)]
CANDIDATES: list[tuple[str, list[Workload], list[Tiles | Pipeline]]] = [
    ("forward", [LONG_64, workloads.BERT], FORWARD_64),
    ("forward", [workloads.JOINT, workloads.RAGGED], FORWARD_128),
    ("forward", [LONG_256], [Tiles(128, 64, 8, 2, tma=True)]),
    ("forward", [workloads.CROSS], [Tiles(64, 128, 4, 1), Tiles(128, 16, 4, 1), Tiles(64, 32, 4, 1)]),
    ("forward", workloads.DECODE, [Tiles(16, 64, 4, 2), Tiles(16, 32, 2, 4)]),
    ("backward_dq", [LONG_64, workloads.BERT], BACKWARD_64),
    ("backward_dq", [workloads.JOINT], [Pipeline(128, 2, 2, 1, 240), Tiles(128, 64, 8, 3, tma=True)]),
    ("backward_dkdv", [LONG_64, workloads.BERT], BACKWARD_64),
    (
        "backward_dkdv",
        [workloads.JOINT],
        [Pipeline(64, 4, 4), tuning.FUSED_BACKWARD[128], Tiles(64, 64, 4, 2, tma=True)],
    ),
]


def backward(workload: Workload) -> Callable[[], Any]:
    return benchmark.backward_alone(ours(workload), *workload.inputs())


def cases() -> list[Case]:
    result = []
    for kernel, shapes, rows in CANDIDATES:
        for workload in shapes:
            prepare = partial(partial(forward, ours) if kernel == "forward" else backward, workload)
            result += sweep.candidates(f"{kernel}, {workload}", prepare, tuning, f"select_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
