"""Times candidate rows for `_attention/tuning.py`. A backward row's time includes the other backward kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workloads import LARGE, Workload, forward

from forgetting_attn import parallel_forgetting_attn
from forgetting_attn._attention import tuning
from forgetting_attn._common.attention.config import Pipeline, Tiles
from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case

WORKLOADS = {64: LARGE[0], 128: LARGE[2], 256: Workload(2, 4096, 8, 8, 256)}
CANDIDATES: dict[str, dict[int, list[Tiles | Pipeline]]] = {
    "forward": {
        64: [Pipeline(128, 4, 4, 2, optimistic=True), Pipeline(128, 4, 4, 2), Tiles(128, 64, 4, 3, True, True)],
        128: [Pipeline(128, 2, 2, 2, optimistic=True), Pipeline(128, 2, 3), Tiles(128, 128, 8, 3, True, True)],
        256: [Tiles(128, 64, 8, 2, True, True)],
    },
    "backward_dq": {
        64: [Pipeline(64, 6, 6, in_registers=True), Tiles(64, 64, 4, 3, True)],
        128: [Pipeline(128, 2, 2, 1, 240), Tiles(64, 64, 4, 2, True)],
        256: [Tiles(64, 64, 4, 2, True)],
    },
    "backward_dkdv": {
        64: [Pipeline(64, 6, 6, 2), Tiles(64, 64, 4, 2, True)],
        128: [Pipeline(64, 4, 4), Tiles(64, 64, 4, 2, True)],
        256: [Tiles(32, 64, 8, 2, True)],
    },
}


def backward(workload: Workload) -> Callable[[], Any]:
    return benchmark.backward_alone(parallel_forgetting_attn, *workload.inputs())


def cases() -> list[Case]:
    result = []
    for kernel, tables in CANDIDATES.items():
        for width, rows in tables.items():
            workload = WORKLOADS[width]
            prepare = partial(partial(forward, parallel_forgetting_attn) if kernel == "forward" else backward, workload)
            result += sweep.candidates(f"{kernel}: {workload}", prepare, tuning, f"select_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
