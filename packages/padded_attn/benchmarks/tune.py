"""Times candidate rows for `_tuning.py`. A backward row's time includes the other backward kernel, as now tuned."""

from collections.abc import Callable
from functools import partial
from typing import Any

import workloads
from workloads import Workload, forward, ours

from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case
from padded_attn import _tuning
from padded_attn._pipelines import Pipeline
from padded_attn._tuning import Tiles

LONG_64, LONG_256 = workloads.HEAD_SIZES[0], workloads.HEAD_SIZES[-1]
FORWARD_64: list[Tiles | Pipeline] = [
    Pipeline(128, 4, 4, 1, 232, True, True, True),
    Pipeline(128, 4, 4, 2, 232, False, False, True),
    Pipeline(64, 8, 8, 2, 232, True, True, True),
]
FORWARD_128: list[Tiles | Pipeline] = [
    Pipeline(128, 2, 2, 2, 232, False, True, True),
    Pipeline(128, 2, 3, 1, 232, False, True, False),
]
BACKWARD_64: list[Tiles | Pipeline] = [
    Pipeline(128, 4, 4, 2, 232, False, False, True),
    *(Pipeline(64, 6, 6, 1, 232, True, False, turns) for turns in (False, True)),
]
CANDIDATES: list[tuple[str, list[Workload], list[Tiles | Pipeline]]] = [
    ("forward", [LONG_64], FORWARD_64),
    (
        "forward",
        [workloads.BERT],
        [*FORWARD_64, Tiles(128, 64, 4, 3, True), Tiles(128, 64, 4, 3), Tiles(128, 32, 4, 3)],
    ),
    ("forward", [workloads.JOINT, workloads.RAGGED], FORWARD_128),
    ("forward", [LONG_256], [Pipeline(64, 2, 2, 1, 240, False, True, True), Tiles(128, 64, 8, 2, True)]),
    ("forward", [workloads.CROSS], [Tiles(128, 128, 8, 1), Tiles(128, 32, 4, 1), Pipeline(128, 4, 4, 2)]),
    ("forward", workloads.DECODE, [Tiles(16, 64, 4, 2), Tiles(16, 32, 2, 4), Tiles(16, 64, 4, 4)]),
    ("grad_queries", [LONG_64, workloads.BERT], BACKWARD_64),
    ("grad_queries", [workloads.JOINT], [Pipeline(64, 4, 4, 1, 232, True, False, True)]),
    ("grad_keys", [LONG_64, workloads.BERT], BACKWARD_64),
    ("grad_keys", [workloads.JOINT], [Pipeline(64, 4, 4, 1, 240, False, False, True)]),
]


def backward(workload: Workload) -> Callable[[], Any]:
    return benchmark.backward_alone(ours(workload), *workload.inputs())


def cases() -> list[Case]:
    result = []
    for kernel, shapes, rows in CANDIDATES:
        for workload in shapes:
            prepare = partial(partial(forward, ours) if kernel == "forward" else backward, workload)
            result += sweep.candidates(f"{kernel}, {workload}", prepare, _tuning, f"select_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
