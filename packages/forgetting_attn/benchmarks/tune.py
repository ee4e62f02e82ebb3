"""Times candidate rows for `_attention/tuning.py`. A backward row's time includes the other backward kernel."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from workloads import LARGE, PACKED, Attention, Workload, forward, in_sequences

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
# For short sequences: the tokens of a resident tile and of a streamed one, warps and stages.
SHORT_CANDIDATES = [(64, 32, 4, 1), (64, 32, 4, 2), (64, 16, 4, 2), (64, 64, 4, 1), (32, 32, 2, 1), (16, 16, 1, 2)]


def backward(attention: Attention, workload: Workload) -> Callable[[], Any]:
    return benchmark.backward_alone(attention, *workload.inputs())


def cases() -> list[Case]:
    result = []
    for kernel, tables in CANDIDATES.items():
        timed = forward if kernel == "forward" else backward
        for width, rows in tables.items():
            workload = WORKLOADS[width]
            prepare = partial(timed, parallel_forgetting_attn, workload)
            result += sweep.candidates(f"{kernel}: {workload}", prepare, tuning, f"select_{kernel}", rows)
        rows = [
            Tiles(streamed, resident, warps, stages)
            if kernel == "backward_dkdv"
            else Tiles(resident, streamed, warps, stages)
            for resident, streamed, warps, stages in SHORT_CANDIDATES
        ]
        for width, length in itertools.product(tables, (8, 180)):
            workload = PACKED._replace(size=width)
            label, prepare = (
                f"short_{kernel}: {workload}, in sequences of {length}",
                partial(in_sequences, length, timed, workload),
            )
            result += sweep.candidates(label, prepare, tuning, f"select_short_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
