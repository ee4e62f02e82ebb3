"""scores[m, n] = -inf where n is outside [row_starts[m], row_k_seqlens[m]).

One program owns BLOCK_COLUMNS columns of one row.
"""

import triton
import triton.language as tl

from .schedule import load_count


@triton.jit(do_not_specialize=["row_starts", "stride_start", "width"])
def fill_tails_kernel(
    scores: tl.tensor,
    row_starts: tl.tensor,
    stride_start: tl.tensor,
    row_k_seqlens: tl.tensor,
    width: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK_COLUMNS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    start, end = load_count(row_starts, stride_start, row, True), tl.load(row_k_seqlens + row)
    hidden = ((column < start) | (column >= end)) & (column < width)
    tl.store(scores + row * width + column, float("-inf"), hidden)
