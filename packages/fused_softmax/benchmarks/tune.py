"""Times candidate rows for `_softmax/tuning.py`, for each pass on its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from torch import Tensor
from workloads import LARGE

from fused_softmax import fused_softmax
from fused_softmax._common.sizes import next_power_of_two
from fused_softmax._softmax import tuning
from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case

Inputs = Callable[[], tuple[Tensor, Tensor, Tensor]]


def prepared(inputs: Inputs, backward: bool) -> Callable[[], Any]:
    logits, mask, bias = inputs()
    if backward:
        return benchmark.backward_alone(lambda logits, bias: fused_softmax(logits, mask, bias), logits, bias)
    return partial(fused_softmax, logits, mask, bias)


def neighbours(width: int, backward: bool) -> list[tuning.Tiles]:
    """Rows that differ from the table's in one field."""
    row = tuning.select_tiles(width, 1 if width % 2 else 2, backward)
    rows = [row._replace(thread_elements=count) for count in (8, 16, 32)]
    rows += [row._replace(loads=loads) for loads in get_args(tuning.Loads)]
    if width > tuning.LONGEST_HELD_ROW:
        rows += [row._replace(warps=warps) for warps in (4, 8, 16)]
    else:
        whole = next_power_of_two(width)
        rows += [row._replace(most_steps=steps) for steps in (max(1, row.most_steps // 2), row.most_steps * 2)]
        rows += [row._replace(narrowest_chunk=max(2, whole // chunks)) for chunks in (2, 4, 8)]
    return [each for each in dict.fromkeys(rows) if each != row]


def cases(label: str, width: int, inputs: Inputs) -> list[Case]:
    result = []
    for name, backward in (("forward", False), ("backward", True)):
        prepare = partial(prepared, inputs, backward)
        result += sweep.candidates(f"{label}, {name}", prepare, tuning, "select_tiles", neighbours(width, backward))
    return result


if __name__ == "__main__":
    sweep.main([case for each in LARGE for case in cases(str(each), each.size, each.inputs)])
