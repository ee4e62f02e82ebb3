"""Writes down the split at which each program of the scoring would start. `CONFIG` is a `launch.LineConfig`."""

import triton
import triton.language as tl

from .schedule import SPLIT_FIELDS, Batch, take_share

# The scoring's own limits are not known yet. This one leaves room to round up to whole tiles in int32.
_MOST_ROWS_OR_KEYS = tl.constexpr(1 << 30)


@triton.jit(
    do_not_specialize=["cu_seqlen_q", "stride_boundary", "k_seqlens", "stride_length", "requests", "fewest_steps"]
)
def prepare_schedule_kernel(
    cu_seqlen_q: tl.tensor,
    stride_boundary: tl.tensor,
    k_seqlens: tl.tensor,
    stride_length: tl.tensor,
    requests: tl.tensor,
    fewest_steps: tl.tensor,
    schedule: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    batch = Batch(
        cu_seqlen_q, stride_boundary, k_seqlens, stride_length, requests, _MOST_ROWS_OR_KEYS, _MOST_ROWS_OR_KEYS, 0
    )
    steps, request, tile, step, _, _ = take_share(batch, tl.arange(0, CONFIG.block_requests), fewest_steps, CONFIG)
    split = schedule + tl.program_id(0) * SPLIT_FIELDS
    tl.store(split, tl.where(steps > 0, request, requests))
    tl.store(split + 1, tl.where(steps > 0, tile, 0))
    tl.store(split + 2, tl.where(steps > 0, step, 0))
