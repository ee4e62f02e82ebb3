"""The workspace as the kernels see it. All logarithms are to base 2.

For a query i and a key j in an earlier block, the sum of the gates between them is

    SUFFIX[j] + (totals of the blocks in between) + PREFIX[i]

which subtracts nothing, so its error does not grow with the length. Within one block it is PREFIX[i] - PREFIX[j],
where PREFIX is kept as two floats.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.splits import share_of
from .. import workspace

BLOCK = tl.constexpr(workspace.BLOCK)
SUM_FIELDS = tl.constexpr(workspace.SUM_FIELDS)
PLAN_FIELDS = tl.constexpr(workspace.PLAN_FIELDS)

# sums[head, field, token]
PREFIX = tl.constexpr(0)  # The gates from the start of the block up to this one.
PREFIX_LOW = tl.constexpr(1)  # What rounding PREFIX to float32 lost.
SUFFIX = tl.constexpr(2)  # The gates after this one, up to the end of the block.
LSE = tl.constexpr(3)  # The log-sum-exp of a query's logits, or +inf if it is no query.
EXTENT = SUFFIX  # A token of a short sequence has this instead: see `short.py`.

# plan[head, slot, field], in the order of `Block`
ORIGIN = tl.constexpr(0)
LENGTH = tl.constexpr(1)
NUMBER = tl.constexpr(2)
REAL = tl.constexpr(3)
FIRST_KEY_BLOCK = tl.constexpr(4)
LAST_QUERY_BLOCK = tl.constexpr(5)
# The rest is zero unless the row is crowded.
LONG_SLOTS = tl.constexpr(6)  # How many slots are in use.
SHORT_FIRST = tl.constexpr(7)  # These three are the `Run` of the cell that has the slot's number.
SHORT_STOP = tl.constexpr(8)
SHORT_OFFSET = tl.constexpr(9)

# summary[head, field, slot], for pruning
SUMMARY_FIELDS = tl.constexpr(5)
TOTAL = tl.constexpr(0)  # Of the block's gates.
KEY_MASS = tl.constexpr(1)  # The log-sum-exp of SUFFIX.
KEY_NORM = tl.constexpr(2)  # The largest |k|.
QUERY_NORM = tl.constexpr(3)  # The largest |scale q|.
QUERY_SLACK = tl.constexpr(4)  # The largest PREFIX[i] - logit(i, i).

# rows[head, field, token], for the backward pass
ROW_FIELDS = tl.constexpr(4)
SHIFT = tl.constexpr(0)  # PREFIX - LSE.
DELTA = tl.constexpr(1)  # out . grad_out, without the rounding of `out`.
ROW_SUM = tl.constexpr(2)  # Of the logits' gradient: what rounding DELTA leaves.
BALANCE = tl.constexpr(3)  # Its column sum minus its row sum.


UNSPECIALIZED = [
    "batch_heads",
    "heads",
    "group",
    "slots",
    "first_query",
    "window",
    "wave",
    "crowded",
    "tokens",
    "splits",
]
"""Triton would compile anew when one became 1 or a multiple of 16. In a tuple that could not be prevented."""


class Sizes(NamedTuple):
    batch_heads: tl.tensor
    heads: tl.tensor
    group: tl.tensor
    slots: tl.tensor
    first_query: tl.tensor
    """Its position among the keys."""
    window: tl.tensor


class Block(NamedTuple):
    """One slot of the plan. Positions and block numbers count from the start of the sequence."""

    origin: tl.tensor
    """The sequence's first token in k."""
    length: tl.tensor
    number: tl.tensor
    """At or beyond the end of the sequence if the slot is unused."""
    real: tl.tensor
    """False for padding."""
    first_key_block: tl.tensor
    """The earliest block that this block's queries attend to."""
    last_query_block: tl.tensor
    """The latest block that attends to this block's keys."""


class Fields(NamedTuple):
    """One sequence's part of an array `[head, field, position]`."""

    pointer: tl.tensor
    stride: tl.tensor


class KeyRange(NamedTuple):
    """The key tiles of a query tile: `edge_tiles` that the window cuts, then whole ones, then the diagonal block's."""

    whole_start: tl.tensor
    whole_stop: tl.tensor
    """Before `diagonal_start` only in a split."""
    diagonal_start: tl.tensor
    edge_tiles: tl.tensor
    masked_tiles: tl.tensor
    """The edge tiles and the diagonal ones."""


class QueryRange(NamedTuple):
    """The query tiles of a key tile: `head_tiles` from `head_start` on, then whole ones, then `tail_tiles`.

    The head is the diagonal block, or the tile that q starts in. The window or the end of the sequence cuts the tail.
    """

    head_start: tl.tensor
    head_tiles: tl.tensor
    whole_start: tl.tensor
    whole_stop: tl.tensor
    tail_tiles: tl.tensor


@triton.jit
def is_visible(queries: tl.tensor, keys: tl.tensor, window: tl.tensor) -> tl.tensor:
    """From positions that broadcast."""
    return (queries - keys).to(tl.uint32) < window.to(tl.uint32)


@triton.jit
def plan_entry(plan: tl.tensor, batch_head: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return plan + (batch_head.to(tl.int64) * slots + slot) * PLAN_FIELDS


@triton.jit
def slots_to_visit(plan: tl.tensor, slots: tl.tensor, crowded: tl.tensor) -> tl.tensor:
    """A Hopper kernel's loader would take nearly as long over an unused slot as over a job."""
    return tl.load(plan + LONG_SLOTS, crowded > 0, slots)


@triton.jit
def load_block(plan: tl.tensor, batch_head: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> Block:
    entry = plan_entry(plan, batch_head, slot, slots)
    number = tl.load(entry + NUMBER)
    # Decreasing boundaries make sequences share slots, and then pruning can leave any block number here.
    first_key_block = tl.minimum(tl.maximum(tl.load(entry + FIRST_KEY_BLOCK), 0), number)
    real = tl.where(tl.load(entry + REAL) != 0, True, False)  # Triton 3.9's interpreter takes no comparison as a mask.
    return Block(
        tl.load(entry + ORIGIN),
        tl.load(entry + LENGTH),
        number,
        real,
        first_key_block,
        tl.load(entry + LAST_QUERY_BLOCK),
    )


@triton.jit
def sequence_fields(
    array: tl.tensor,
    batch_head: tl.tensor,
    first_slot: tl.tensor,
    slots: tl.tensor,
    FIELDS: tl.constexpr,
    PER_SLOT: tl.constexpr,
) -> Fields:
    return Fields(
        array + (batch_head.to(tl.int64) * FIELDS * slots + first_slot) * PER_SLOT, slots.to(tl.int64) * PER_SLOT
    )


@triton.jit
def field(fields: Fields, FIELD: tl.constexpr) -> tl.tensor:
    return fields.pointer + FIELD * fields.stride


@triton.jit
def store_delta(
    row_data: Fields, rows: tl.tensor, delta: tl.tensor, row_sum: tl.tensor, live: tl.tensor | None = None
) -> None:
    """`row_sum` is that of the logits' gradient, as computed with `delta`.

    It would be zero but for the rounding of `out`, so it is just what `delta` lacks. The gates' gradient adds up the
    errors of all later rows, and would be swamped by them where it is small.
    """
    corrected = delta + row_sum
    tl.store(field(row_data, DELTA) + rows, corrected, live)
    tl.store(field(row_data, ROW_SUM) + rows, row_sum - (corrected - delta), live)


@triton.jit
def store_row_data(
    row_data: Fields,
    own_row_sums: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    row_sum: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> None:
    """For one slot. A split has only a part of the row sum, so `correct_deltas_kernel` corrects `delta` later."""
    if splits > 1:
        tl.store(own_row_sums + rows, row_sum)
    if split == 0:
        tl.store(field(row_data, SHIFT) + rows, shift)
        store_delta(row_data, rows, delta, tl.where(splits > 1, 0.0, row_sum))


@triton.jit
def split_row_sums(
    row_sums: tl.tensor,
    batch_head: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    first_query: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """In `row_sums[head, slot, split, token]`, whose slots start with the first query's."""
    first_slot = first_query // BLOCK
    return row_sums + ((batch_head * (slots - first_slot) + slot - first_slot) * splits + split) * BLOCK


@triton.jit
def total_if_block_starts(sums: Fields, position: tl.tensor) -> tl.tensor:
    """The total of the block that starts at `position`, or 0 in the middle of a block."""
    tl.static_assert(BLOCK & (BLOCK - 1) == 0, "a block's last position is found by setting bits")
    total = tl.load(field(sums, PREFIX) + (position | (BLOCK - 1)))
    return tl.where(position % BLOCK == 0, total, 0.0)


@triton.jit
def total_if_block_ends(sums: Fields, stop: tl.tensor) -> tl.tensor:
    return tl.where(tl.cast(stop, tl.int32) % BLOCK == 0, tl.load(field(sums, PREFIX) + stop - 1), 0.0)


@triton.jit
def totals_between(sums: Fields, start: tl.tensor, stop: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The sum of the blocks that begin at `start` or later, and end by `stop`. `lanes` is any `arange`."""
    totals = lanes.to(tl.float32) * 0
    for first in range(start, stop, lanes.shape[0] * BLOCK):
        ends = first + lanes * BLOCK + BLOCK - 1
        totals += tl.load(field(sums, PREFIX) + ends, ends < stop, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def masked_tile_key_bias(
    sums: Fields, keys: tl.tensor, between: tl.tensor, on_diagonal: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """What the keys add to PREFIX and to PREFIX_LOW, in the queries' own block or in an earlier one."""
    high = tl.where(on_diagonal, -tl.load(field(sums, PREFIX) + keys), tl.load(field(sums, SUFFIX) + keys) + between)
    return high, tl.where(on_diagonal, -tl.load(field(sums, PREFIX_LOW) + keys), 0.0)


@triton.jit
def key_range(
    block: Block, start: tl.tensor, first_query: tl.tensor, window: tl.tensor, CONFIG: tl.constexpr
) -> KeyRange:
    tl.static_assert(
        BLOCK % CONFIG.block_queries == 0 and BLOCK % CONFIG.block_keys == 0, "no tile may span two blocks"
    )
    stop = tl.minimum(start + CONFIG.block_queries, block.length)
    diagonal_start = block.number * BLOCK
    first_key = tl.maximum(start - window + 1, block.first_key_block * BLOCK) // CONFIG.block_keys * CONFIG.block_keys
    first_key = tl.minimum(first_key, diagonal_start)
    whole_start = tl.cdiv(tl.maximum(stop - window, first_key), CONFIG.block_keys) * CONFIG.block_keys
    whole_start = tl.minimum(whole_start, diagonal_start)
    edge_tiles = (whole_start - first_key) // CONFIG.block_keys
    masked_tiles = edge_tiles + tl.cdiv(stop - diagonal_start, CONFIG.block_keys)
    has_queries = block.real & (start < stop) & (block.origin + stop > first_query)
    return KeyRange(
        tl.where(has_queries, whole_start, diagonal_start),
        diagonal_start,
        diagonal_start,
        tl.where(has_queries, edge_tiles, 0),
        tl.where(has_queries, masked_tiles, 0),
    )


@triton.jit
def share_of_keys(
    keys: KeyRange, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr, NEEDS_MASKED_TILE: tl.constexpr
) -> KeyRange:
    """The splits share out the earlier blocks' tiles, nearest first, and the first split has the diagonal block too.

    A later split that NEEDS_MASKED_TILE counts its farthest tile as an edge tile.
    """
    nearer, count = share_of(keys.edge_tiles + (keys.whole_stop - keys.whole_start) // STEP, split, splits)
    stop = keys.whole_stop - nearer * STEP
    start = stop - count * STEP
    whole_start = tl.maximum(keys.whole_start, start)
    if NEEDS_MASKED_TILE:
        whole_start = tl.maximum(whole_start, start + tl.where(split > 0, STEP, 0))
    whole_start = tl.minimum(whole_start, stop)
    edge_tiles = (whole_start - start) // STEP
    diagonal_tiles = tl.where(split == 0, keys.masked_tiles - keys.edge_tiles, 0)
    return KeyRange(whole_start, stop, keys.diagonal_start, edge_tiles, edge_tiles + diagonal_tiles)


@triton.jit
def totals_of_nearer_splits(sums: Fields, keys: KeyRange, lanes: tl.tensor) -> tl.tensor:
    """What a walk from the diagonal would have added up by `keys.whole_stop`."""
    totals = 0.0
    if keys.whole_stop < keys.diagonal_start:
        totals = totals_between(sums, tl.cdiv(keys.whole_stop, BLOCK) * BLOCK, keys.diagonal_start, lanes)
    return totals


@triton.jit
def masked_tile_start(keys: KeyRange, index: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Edge tiles come first, and continue backwards from the whole ones, so that the total in between carries on."""
    return tl.where(
        index < keys.edge_tiles,
        keys.whole_start - (index + 1) * STEP,
        keys.diagonal_start + (index - keys.edge_tiles) * STEP,
    )


@triton.jit
def query_range(
    block: Block, start: tl.tensor, origin: tl.tensor, window: tl.tensor, CONFIG: tl.constexpr
) -> QueryRange:
    """`origin` is the sequence's first token in q, which is negative if q starts later."""
    tl.static_assert(
        BLOCK % CONFIG.block_queries == 0 and BLOCK % CONFIG.block_keys == 0, "no tile may span two blocks"
    )
    STEP: tl.constexpr = CONFIG.block_queries
    first_query = tl.maximum(-origin, start)
    kept_stop = tl.minimum(block.length, (block.last_query_block + 1) * BLOCK)
    kept_stop = tl.where(block.real & (start < block.length), kept_stop, 0)
    stop = tl.minimum(kept_stop, start + CONFIG.block_keys - 1 + window)
    head_start = first_query // STEP * STEP
    whole_start = tl.maximum((block.number + 1) * BLOCK, head_start + STEP)
    whole_stop = tl.maximum(whole_start, tl.minimum(kept_stop, start + window) // STEP * STEP)
    head_tiles = tl.cdiv(tl.maximum(tl.minimum(whole_start, stop) - head_start, 0), STEP)
    return QueryRange(head_start, head_tiles, whole_start, whole_stop, tl.cdiv(tl.maximum(stop - whole_stop, 0), STEP))
