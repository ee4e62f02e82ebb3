"""Times candidate rows for `_pair_bias/tuning.py`. A backward row's time includes the other backward kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triangles import Triangle, forward, ours

from fused_softmax._pair_bias import tuning
from fused_softmax._pair_bias.tuning import Tiles
from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case

TRIANGLE = Triangle(512)
CANDIDATES: dict[str, list[Tiles | tuning.Pipeline]] = {
    "attend": [
        tuning.Pipeline(32),
        tuning.Pipeline(64, stages=4),
        Tiles(64, 64, 4, 2),
        Tiles(128, 32, 4, 3),
        Tiles(128, 64, 4, 3),
        Tiles(128, 64, 8, 3),
        Tiles(64, 128, 4, 2),
    ],
    "grad_q": [Tiles(64, 64, 4, 2), Tiles(128, 32, 4, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 4)],
    "grad_kv": [Tiles(64, 64, 4, 2), Tiles(32, 128, 4, 3), Tiles(32, 128, 8, 3), Tiles(32, 64, 4, 4)],
    "grad_bias": [Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3), Tiles(64, 128, 4, 2), Tiles(128, 32, 4, 3)],
}


def backward() -> Callable[[], Any]:
    function, inputs = ours(TRIANGLE)
    return benchmark.backward_alone(function, *inputs)


def cases() -> list[Case]:
    result = []
    for kernel, rows in CANDIDATES.items():
        prepare = partial(forward, ours, TRIANGLE) if kernel == "attend" else backward
        result += sweep.candidates(f"{kernel}, {TRIANGLE}", prepare, tuning, f"select_{kernel}", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
