"""scores[m, n] = -inf where n >= row_k_seqlens[m]. One program owns BLOCK_COLUMNS columns of one row."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width"])
def fill_tails_kernel(
    scores: tl.tensor, row_k_seqlens: tl.tensor, width: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> None:
    blocks = tl.cdiv(width, BLOCK_COLUMNS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    hidden = (column >= tl.load(row_k_seqlens + row)) & (column < width)
    tl.store(scores + row * width + column, float("-inf"), hidden)
