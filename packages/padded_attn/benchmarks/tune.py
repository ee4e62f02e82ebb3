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

WORKLOADS = {
    64: [workloads.BERT, workloads.HEAD_SIZES[0]],
    128: [workloads.JOINT, workloads.RAGGED],
    256: [workloads.HEAD_SIZES[-1]],
}
CANDIDATES: dict[str, dict[int, list[Tiles | Pipeline]]] = {
    "forward": {
        64: [
            Pipeline(128, 4, 4, 2),
            Pipeline(128, 4, 4, 1, in_registers=True, optimistic=True),
            Tiles(64, 64, 4, 3),
            Tiles(64, 64, 4, 2, True),
            Tiles(64, 128, 4, 2, True),
            Tiles(128, 64, 4, 3, True),
        ],
        128: [
            Pipeline(128, 2, 2, 2),
            Pipeline(128, 3, 2, 1, optimistic=True),
            Pipeline(128, 3, 2, 1, 240, in_registers=True, optimistic=True),
            Tiles(128, 128, 8, 3, True),
            Tiles(64, 64, 4, 2),
            Tiles(64, 64, 4, 2, True),
        ],
        256: [Tiles(64, 64, 4, 2, True), Tiles(128, 32, 8, 3, True)],
    },
    "grad_queries": {
        64: [Pipeline(64, 6, 6, 1, in_registers=True), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2, True)],
        128: [
            Pipeline(128, 2, 2, 1, 240),
            Pipeline(64, 4, 4, in_registers=True),
            Tiles(64, 64, 4, 2, True),
            Tiles(128, 64, 8, 3, True),
        ],
        256: [Tiles(128, 32, 8, 2, True), Tiles(64, 64, 4, 2, True)],
    },
    "grad_keys": {
        64: [Pipeline(64, 6, 6, 1, in_registers=True), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2, True)],
        128: [Pipeline(64, 4, 4, 1, 240), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2, True)],
        256: [Tiles(64, 64, 8, 2, True), Tiles(32, 32, 4, 2, True)],
    },
}


def backward(workload: Workload) -> Callable[[], Any]:
    return benchmark.backward_alone(ours(workload), *workload.inputs())


def cases() -> list[Case]:
    result = []
    for kernel, tables in CANDIDATES.items():
        for width, rows in tables.items():
            for workload in WORKLOADS[width]:
                prepare = partial(partial(forward, ours) if kernel == "forward" else backward, workload)
                result += sweep.candidates(f"{kernel}, {workload}", prepare, _tuning, f"select_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
