"""The layout of what the forward pass keeps for the backward pass.

Every sequence is cut into blocks of BLOCK tokens from its own start, and each block has a *slot* in the workspace.
Padding before and after the sequences is cut up likewise, so that its zeros get written.

A row is *crowded* if it has so many sequences that this could take 1.5 slots for every BLOCK tokens. Then only its long
sequences get slots, which are the first ones. The tokens of the *short* ones follow those slots without gaps.
"""

import torch
from torch import Tensor

from .._common.sizes import ceil_div

BLOCK = 128
SUM_FIELDS = 4
"""Floats for each token and head. `kernels/blocks.py` names them."""
PLAN_FIELDS = 10
"""Integers for each slot and head."""
LONGEST_SHORT = 192
"""At least 170, so that a longer sequence fills two thirds of its slots. At most 256, above which one may be pruned."""
SPARE_SLOTS = 12
"""At least 4, or a row without `cu_seqlens` could be crowded. So few cost less than the short sequences' launches."""


def count_slots(keys: int, cu_seqlens: Tensor | None, seq_start: Tensor | None) -> int:
    """Enough slots for any boundaries, since the host never reads them."""
    if cu_seqlens is None:
        return ceil_div(keys, BLOCK) + (0 if seq_start is None else 2)
    # Unlike `min`, this does not make a compiled graph depend on which is smaller.
    slots: int = torch.sym_min(keys // BLOCK + cu_seqlens.shape[0] + 1, _most_slots(keys))
    return slots


def is_crowded(keys: int, slots: int) -> bool:
    """From the slots, since the backward pass is not given the boundaries."""
    return slots == _most_slots(keys)


def count_sequences(keys: int, slots: int) -> int:
    """In a row, likewise. A crowded one may have more."""
    return max(slots - ceil_div(keys, BLOCK) - 2, 1)


def _most_slots(keys: int) -> int:
    return 3 * keys // (2 * BLOCK) + SPARE_SLOTS


def sums_and_plan_shapes(
    q: Tensor, k: Tensor, cu_seqlens: Tensor | None, seq_start: Tensor | None
) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The float32 sums for each token, and the int32 plan for each slot."""
    batch_heads, slots = q.shape[0] * q.shape[2], count_slots(k.shape[1], cu_seqlens, seq_start)
    return (batch_heads, SUM_FIELDS, slots * BLOCK), (batch_heads, slots, PLAN_FIELDS)
