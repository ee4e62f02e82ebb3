"""A sink's gradient is minus the sum of its weight times each query's DELTA. One program owns one head."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from .row_data import BIAS, DELTA, row_field

_BLOCK_ROWS = tl.constexpr(4096)


@triton.jit(do_not_specialize=["batch"])
def grad_sinks_kernel(
    sinks: tl.tensor, grad_sinks: tl.tensor, row_data: tl.tensor, row_length: tl.tensor, batch: tl.tensor
) -> None:
    await_earlier_kernels()
    head, heads = tl.program_id(0), tl.num_programs(0)
    sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
    total = tl.full([_BLOCK_ROWS], 0, tl.float32)
    for first in range(0, batch * row_length, _BLOCK_ROWS):
        index = first + tl.arange(0, _BLOCK_ROWS)
        batch_head, rows, exists = index // row_length * heads + head, index % row_length, index < batch * row_length
        bias = tl.load(row_field(row_data, batch_head, row_length, BIAS) + rows, exists, float("-inf"))
        delta = tl.load(row_field(row_data, batch_head, row_length, DELTA) + rows, exists, 0.0)
        total -= tl.exp2(tl.minimum(sink + bias, 0.0)) * delta
    tl.store(grad_sinks + head, tl.sum(total, 0))
