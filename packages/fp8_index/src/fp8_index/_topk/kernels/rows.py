"""What the top-k's kernels share. Each begins with the same arguments, which describe the rows of scores.

The row stride counts runs of RUN scores, which tells the compiler that they load as vectors.
"""

import triton
import triton.language as tl

from ..._score.kernels.schedule import load_count

UNSPECIALIZED = ["stride_row_runs", "lengths", "stride_length", "width", "k", "unscored"]


@triton.jit
def scored_length(limits: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of a row's columns compete, and how many are taken unread: all of a row of at most `unscored`."""
    lengths, stride_length, width, unscored = limits
    length = tl.minimum(load_count(lengths, stride_length, index, True), width)
    taken_unread = tl.where(length <= unscored, length, 0)
    return length - taken_unread, taken_unread


@triton.jit
def finish_list(
    slots: tl.tensor, stride: tl.tensor, listed: tl.tensor, taken_unread: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """After the `listed` winners come the columns that are taken unread, and then -1."""
    for first in tl.range(listed, k, BLOCK, num_stages=1):
        slot = first + tl.arange(0, BLOCK)
        tl.store(slots + slot.to(tl.int64) * stride, tl.where(slot < taken_unread, slot, -1), slot < k)
