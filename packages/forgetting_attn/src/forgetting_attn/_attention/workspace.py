"""The layout of what the forward pass keeps for the backward pass.

Every sequence is cut into blocks of BLOCK tokens from its own start, and each block has a *slot* in the workspace.
Padding before and after the sequences is cut up likewise, so that its zeros get written.
"""

from torch import Tensor

from .._common.sizes import ceil_div

BLOCK = 128
SUM_FIELDS = 4
"""Floats for each token and head. `kernels/blocks.py` names them."""
PLAN_FIELDS = 6
"""Integers for each slot and head."""


def count_slots(keys: int, cu_seqlens: Tensor | None, seq_start: Tensor | None) -> int:
    """Enough slots for any boundaries, since the host never reads them."""
    if cu_seqlens is not None:
        return keys // BLOCK + cu_seqlens.shape[0] + 1
    return ceil_div(keys, BLOCK) + (0 if seq_start is None else 2)


def sums_and_plan_shapes(
    q: Tensor, k: Tensor, cu_seqlens: Tensor | None, seq_start: Tensor | None
) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The float32 sums for each token, and the int32 plan for each slot."""
    batch_heads, slots = q.shape[0] * q.shape[2], count_slots(k.shape[1], cu_seqlens, seq_start)
    return (batch_heads, SUM_FIELDS, slots * BLOCK), (batch_heads, slots, PLAN_FIELDS)
