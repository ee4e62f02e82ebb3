"""The kernels before and after a keys' kernel that gives dq too: see `_common/attention/sm90/ordered_dq.py`.

One program owns 64 queries of one head. Neighbouring programs take neighbouring heads, as they lie in memory.
"""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.tiles import View, head_of
from .row_data import BIAS, make_row_data, row_field

BLOCK_QUERIES = tl.constexpr(64)


@triton.jit
def _own_queries(
    counters: tl.tensor, heads: tl.tensor, row_length: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The batch, the head, the first query, and their tile's counter."""
    tiles, batch_tile = row_length // BLOCK_QUERIES, tl.program_id(0) // heads
    batch, head, start = batch_tile // tiles, tl.program_id(0) % heads, batch_tile % tiles * BLOCK_QUERIES
    STEP: tl.constexpr = CONFIG.block_streamed
    return batch, head, start, counters + (batch * heads + head) * (row_length // STEP) + start // STEP


@triton.jit(do_not_specialize=["heads", "queries"])
def start_dq_kernel_sm90(
    out: View,
    grad_out: View,
    lse: tl.tensor,
    grad_lse: tl.tensor | None,
    counters: tl.tensor,
    row_data: tl.tensor,
    row_length: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    batch, head, start, counter = _own_queries(counters, heads, row_length, CONFIG)
    tl.store(counter, 0)
    make_row_data(row_data, row_length, out, grad_out, lse, grad_lse, batch, head, start, queries, heads, CONFIG)


@triton.jit
def _load_piece(pointer: tl.tensor, written: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    piece = tl.load(pointer + tl.arange(0, BLOCK_QUERIES * COLUMNS), written, 0.0)
    return piece.reshape(4, COLUMNS // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(BLOCK_QUERIES, COLUMNS)


@triton.jit(do_not_specialize=["heads", "queries"])
def finish_dq_kernel_sm90(
    dq: View,
    sums: tl.tensor,
    scale: tl.tensor,
    counters: tl.tensor,
    row_data: tl.tensor,
    row_length: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    batch, head, start, counter = _own_queries(counters, heads, row_length, CONFIG)
    rows, written = start + tl.arange(0, BLOCK_QUERIES)[:, None], tl.load(counter) != 0
    live = tl.load(row_field(row_data, batch * heads + head, row_length, BIAS) + rows) != float("-inf")
    own = sums + ((batch * heads + head).to(tl.int64) * row_length + start) * CONFIG.key_columns
    result = head_of(dq, batch, head, 0, CONFIG)
    COLUMNS: tl.constexpr = CONFIG.key_columns
    for first in tl.static_range(0, COLUMNS, 64):
        piece = _load_piece(own + BLOCK_QUERIES * first, written, min(COLUMNS - first, 64))
        features = first + tl.arange(0, piece.shape[1])[None, :]
        exists = (rows < queries) & (features < CONFIG.key_size)
        tl.store(result.pointer + rows * result.token_stride + features, tl.where(live, piece * scale, 0.0), exists)
