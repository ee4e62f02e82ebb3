"""Times candidate rows for `_softmax/tuning.py` at the row lengths of `bench_widths.py`."""

from functools import partial

from bench_widths import EVEN, ODD, inputs
from tune import cases

from kernel_shared import sweep

if __name__ == "__main__":
    sweep.main([case for width in EVEN + ODD for case in cases(f"K={width}", width, partial(inputs, width))])
