"""The forward pass. One program holds a block of one query's heads, and streams one split of its keys past them."""

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E
from ..._common.attention.softmax import SoftmaxState, add_tile, finish_rows, start_from_sinks, start_softmax
from ..._common.attention.splits import Partials, share_of, store_split
from .operands import (
    UNSPECIALIZED,
    Table,
    View,
    find_heads,
    in_pool,
    load_indices,
    load_keys,
    load_parts,
    locate_heads,
    multiply_parts,
    store_part,
)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def forward_kernel(
    q: View,
    pool: View,
    indices: Table,
    sinks: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor,
    partials: Partials,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    await_earlier_kernels()
    STEP: tl.constexpr = CONFIG.block_keys
    query, first_head = find_heads(tl.program_id(0) // splits, CONFIG)
    heads, split = first_head + tl.arange(0, CONFIG.block_heads), tl.program_id(0) % splits
    exists = heads < CONFIG.heads
    queries = load_parts(q, locate_heads(q, query, heads), exists, CONFIG)
    state = start_softmax(CONFIG.block_heads, CONFIG.value_width)
    if sinks is not None:
        sink, weight = start_from_sinks(sinks, tl.where(exists, heads, 0), split)
        state = SoftmaxState(state.out, sink, weight)

    first_tile, tiles = share_of(tl.cdiv(picks, STEP), split, splits)
    columns = first_tile * STEP + tl.arange(0, STEP)
    # Fetched a step ahead, the indices leave Triton's whole pipeline to the keys.
    next_slots = load_indices(indices, query, columns, picks)
    for tile in range(tiles):
        slots, next_slots = next_slots, load_indices(indices, query, columns + (tile + 1) * STEP, picks)
        live = in_pool(slots, pool_rows)
        keys = load_keys(pool, slots, live, out.dtype.element_ty, CONFIG)
        logits = tl.where(live[None, :], multiply_parts(queries, keys) * (scale * LOG2_E), float("-inf"))
        state = add_tile(state, logits, keys[0], CONFIG)

    rows = query * CONFIG.heads + heads
    if splits > 1:
        store_split(partials, rows * splits + split, exists, state)
    else:
        finished = finish_rows(state.row_max, state.row_sum, True)
        tl.store(lse + rows, tl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf")), exists)
        result = state.out * tl.where(finished.live, finished.factor, 0.0)[:, None]
        store_part(out + rows * CONFIG.value_size, exists, result, CONFIG.value_size)
