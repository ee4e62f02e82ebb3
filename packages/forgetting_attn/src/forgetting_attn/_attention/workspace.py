"""The layout of what the forward pass keeps for the backward pass.

Every sequence is cut into blocks of BLOCK tokens from its own start, and each block has a *slot* in the workspace.
Padding before and after the sequences is cut up likewise, so that its zeros get written.
"""

import torch
from torch import Tensor

BLOCK = 128
SUM_FIELDS = 4
"""Floats for each token and head. `_kernels/blocks.py` names them."""
PLAN_FIELDS = 6
"""Integers for each slot and head."""


def count_slots(keys: int, cu_seqlens: Tensor | None, seq_start: Tensor | None) -> int:
    """Enough slots for any boundaries, since the host never reads them."""
    if cu_seqlens is not None:
        return keys // BLOCK + cu_seqlens.shape[0] + 1
    return (keys + BLOCK - 1) // BLOCK + (0 if seq_start is None else 2)


def allocate(
    q: Tensor, v: Tensor, cu_seqlens: Tensor | None, seq_start: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the per-token sums and the per-slot plan."""
    batch, queries, heads, _ = q.shape
    slots = count_slots(v.shape[1], cu_seqlens, seq_start)
    return (
        q.new_empty((batch, queries, heads, v.shape[3])),
        q.new_empty((batch * heads, SUM_FIELDS, slots * BLOCK), dtype=torch.float32),
        q.new_empty((batch * heads, slots, PLAN_FIELDS), dtype=torch.int32),
    )


def allocate_grads(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), g.new_empty(g.shape)
