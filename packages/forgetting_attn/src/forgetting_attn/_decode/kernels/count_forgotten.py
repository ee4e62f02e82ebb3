"""Finds how many of a request's oldest keys it has forgotten. The repository's docs/attention.md proves the bound.

With n keys, the first s may be skipped if g[s] + ... + g[n - 1] + log(s) < limit. One program owns one key head of one
request. It walks backwards from the newest gate, so it reads no further than the model remembers.
"""

import triton
import triton.language as tl

from ..._attention.kernels.prune import rounded_up
from ..._common.attention.decode import pages
from ..._common.attention.decode.pages import Pool, load_gates
from ..._common.attention.decode.schedule import load_clamped
from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.tiles import View


@triton.jit(
    do_not_specialize=[
        "cache_seqlens",
        "seq_start",
        "start_heads",
        "capacity",
        "key_heads",
        "group",
        *pages.UNSPECIALIZED,
    ]
)
def count_forgotten_kernel(
    g: View,
    counts: tl.tensor,
    cache_seqlens: tl.tensor,
    seq_start: tl.tensor | None,
    start_heads: tl.tensor,
    capacity: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    limit: tl.tensor,
    block_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_bits: tl.tensor,
    BLOCK_HEADS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_earlier_kernels()
    pool = Pool(block_table, table_stride, pages, page_bits)
    request, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    stop = load_clamped(cache_seqlens + request, True, capacity)
    start = stop * 0
    if seq_start is not None:
        start = load_clamped(seq_start + request * start_heads + tl.minimum(key_head, start_heads - 1), True, capacity)
    count = tl.maximum(stop, start)
    for first_member in range(0, group, BLOCK_HEADS):
        members = first_member + tl.arange(0, BLOCK_HEADS)
        heads, exists = (key_head * group + members)[:, None], members < group
        found, passed = tl.where(exists, start, count), tl.full([BLOCK_HEADS], 0, tl.float64)
        newest, least = stop - 1, start
        while (newest > start) & (least == start) & (count > start):
            tokens = newest - tl.arange(0, STEP)[None, :]
            gates = load_gates(g, pool, request, heads, tokens, tokens > start, exists[:, None]).to(tl.float32)
            sums = passed.to(tl.float32)[:, None] + tl.cumsum(gates, 1)
            bounds = rounded_up(tl.maximum(sums, -3e38, tl.PropagateNan.ALL))  # It would make a NaN of -inf.
            bounds += rounded_up(tl.log(tl.maximum(tokens, 1).to(tl.float32)))
            found = tl.maximum(found, tl.max(tl.where(bounds < limit, tokens, 0), 1))
            newest, least = newest - STEP, tl.min(found, 0)
            passed += tl.sum(gates, 1).to(tl.float64)
        count = tl.minimum(count, least)
    tl.store(counts + tl.program_id(0), count)
