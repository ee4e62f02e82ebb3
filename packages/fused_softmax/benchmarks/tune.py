"""Times candidate rows for `_tuning.py`, for each pass on its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from workloads import LARGE, Workload, forward

from fused_softmax import _tuning, fused_softmax
from kernel_shared import sweep
from kernel_shared.measure import Case

# For each row length, the elements per thread that give a small tile and one twice as large.
ELEMENTS = {32: (16, 32), 129: (20, 40), 256: (16, 32), 259: (20, 40), 384: (12, 24), 700: (12, 24), 1024: (16, 32)}


def backward(workload: Workload) -> Callable[[], Any]:
    logits, mask, bias = workload.inputs()
    output = fused_softmax(logits.requires_grad_(), mask, bias.requires_grad_())
    return partial(torch.autograd.grad, output, (logits, bias), torch.randn_like(output), retain_graph=True)


def rows(size: int, short_walk: int, long_walk: int) -> list[_tuning.Tiles]:
    small, large = ELEMENTS[size]
    result = [_tuning.Tiles(elements, 1, steps, 1) for elements in (small, large) for steps in (short_walk, long_walk)]
    if size % 2:  # Loads of two bytes cannot be staged, so try a smaller tile instead.
        return [*result, *(_tuning.Tiles(small // 2, 1, steps, 1) for steps in (short_walk, long_walk))]
    staged = [_tuning.Tiles(elements, 1, long_walk, 3) for elements in (small, large)]
    return [*result, *staged, _tuning.Tiles(small, 4, short_walk, 1), _tuning.Tiles(small, 2, long_walk, 2)]


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        for name, prepare, walks in (
            ("forward", partial(forward, fused_softmax, workload), (2, 8)),
            ("backward", partial(backward, workload), (16, 64)),
        ):
            candidates = rows(workload.size, *walks)
            result += sweep.candidates(f"{workload}, {name}", prepare, _tuning, "select_tiles", candidates)
    return result


if __name__ == "__main__":
    sweep.main(cases())
