"""Times candidate rows for `_tuning.py` at the row lengths of `bench_widths.py` that AlphaFold's shapes leave out."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from bench_widths import inputs, prepared

from fused_softmax import _tuning, fused_softmax
from fused_softmax._tuning import LONGEST_HELD_ROW, Tiles
from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case

WIDTHS = (5, 17, 33, 65, 128, 511, 813, 1025, 2048, 4097, 8192, 8193, 32768, 2**17 + 1, 2**17 + 16)


def backward(width: int) -> Callable[[], Any]:
    logits, mask, bias = inputs(width)
    return benchmark.backward_alone(lambda logits, bias: fused_softmax(logits, mask, bias), logits, bias)


def rows(width: int, steps: int) -> list[Tiles]:
    if width > LONGEST_HELD_ROW:
        return [Tiles(elements, warps, 1, 1) for elements in (4, 8, 16) for warps in (4, 16, 32)]
    sizes = (10, 20, 40) if width % 2 else (8, 16, 64)
    if width < 128:
        return [Tiles(size, 1, steps, 1, narrowest_chunk=chunk) for size in sizes for chunk in (2, 8, 32)]
    switches = (False, False), (False, True), (True, True)
    return [Tiles(size, 1, steps, 1, *switch) for size, switch in itertools.product(sizes, switches)]


def cases() -> list[Case]:
    result = []
    for width in WIDTHS:
        for name, prepare, steps in (
            ("forward", partial(prepared, width, backward=False, compiled=False), 8),
            ("backward", partial(backward, width), 64),
        ):
            result += sweep.candidates(f"K={width}, {name}", prepare, _tuning, "select_tiles", rows(width, steps))
    return result


if __name__ == "__main__":
    sweep.main(cases())
