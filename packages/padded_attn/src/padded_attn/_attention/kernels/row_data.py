"""What the keys' backward kernel needs of each query: float32 `[batch x head, ROW_FIELDS, padded queries]`."""

import triton
import triton.language as tl

from ..._common.attention.config import RESIDENT_TOKENS
from ..._common.attention.logits import LOG2_E
from ..._common.attention.tiles import View, head_of, load_rows

ROW_FIELDS = tl.constexpr(2)
BIAS = tl.constexpr(0)  # Minus the log-sum-exp to base 2, and -inf for a query that takes no part.
DELTA = tl.constexpr(1)  # out . grad_out - grad_lse

PADDING = tl.constexpr(RESIDENT_TOKENS)
"""The queries are padded to a multiple of this, so that no kernel needs a mask to read or write their data."""


_LEAST_BIASED_LSE = tl.constexpr(-1e7)


@triton.jit
def takes_part(lse: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Whether a query has gradients.

    If a bias like -1e9 hides its whole row, float32 has lost the sum of its weights, and each would come back as 1.
    """
    return ~(lse < _LEAST_BIASED_LSE) if CONFIG.pair_bias else lse != float("-inf")


@triton.jit
def row_field(row_data: tl.tensor, batch_head: tl.tensor, row_length: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return row_data + (batch_head.to(tl.int64) * ROW_FIELDS + FIELD) * row_length


@triton.jit
def make_row_data(
    row_data: tl.tensor,
    row_length: tl.tensor,
    out: View,
    grad_out: View,
    lse: tl.tensor,
    grad_lse: tl.tensor | None,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Stores it for one tile. Returns which queries take part, their BIAS and DELTA, and the tile of `grad_out`."""
    rows = start + tl.arange(0, CONFIG.block_queries)
    lse_offsets = (batch.to(tl.int64) * queries + rows) * heads + head
    row_lse = tl.load(lse + lse_offsets, rows < queries, float("-inf"))
    live = takes_part(row_lse, CONFIG)
    bias = tl.where(live, row_lse * -LOG2_E, float("-inf"))
    grads = load_rows(head_of(grad_out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    outputs = load_rows(head_of(out, batch, head, 0, CONFIG), start, live, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + lse_offsets, live, 0.0)
    tl.store(row_field(row_data, batch * heads + head, row_length, BIAS) + rows, bias)
    tl.store(row_field(row_data, batch * heads + head, row_length, DELTA) + rows, delta)
    return live, bias, delta, grads
