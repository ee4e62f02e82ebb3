"""What the queries' backward kernel leaves for the keys' one: float32 `[batch x head, ROW_FIELDS, padded queries]`."""

import triton
import triton.language as tl

from ..._common.attention.config import RESIDENT_TOKENS

ROW_FIELDS = tl.constexpr(2)
BIAS = tl.constexpr(0)  # Minus the log-sum-exp to base 2, and -inf for a query that takes no part.
DELTA = tl.constexpr(1)  # out . grad_out - grad_lse

PADDING = tl.constexpr(RESIDENT_TOKENS)
"""The queries are padded to a multiple of this, so that no kernel needs a mask to read or write their data."""


@triton.jit
def row_field(row_data: tl.tensor, batch_head: tl.tensor, row_length: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return row_data + (batch_head.to(tl.int64) * ROW_FIELDS + FIELD) * row_length
