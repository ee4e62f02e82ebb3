"""totals[group, column] = the sum over term of terms[group, term, column], in float32 and in a fixed order.

This finishes a bias's gradient from the backward kernel's partial sums. A program owns BLOCK_COLUMNS of one group.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["term_count"])
def finish_kernel(
    terms: tl.tensor,
    totals: tl.tensor,
    term_count: tl.tensor,
    column_count: tl.tensor,
    BLOCK_TERMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(column_count, BLOCK_COLUMNS)
    group = (tl.program_id(0) // column_blocks).to(tl.int64)
    columns = (tl.program_id(0) % column_blocks).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    sums = tl.zeros((BLOCK_TERMS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, term_count, BLOCK_TERMS):
        indices = start + tl.arange(0, BLOCK_TERMS)[:, None]
        pointers = terms + (group * term_count + indices) * column_count + columns
        sums += tl.load(pointers, (indices < term_count) & (columns < column_count), other=0).to(tl.float32)
    tl.store(totals + group * column_count + columns, tl.sum(sums, 0, keep_dims=True), columns < column_count)
