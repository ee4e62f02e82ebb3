"""What the kernels for the short sequences of a crowded row share. Their tiles are counted from the start of the row.

Sequences share a tile, and a mask keeps them apart. A weight of zero would not remove another sequence's NaN or
infinity, though. So what the weights multiply goes through `only_finite`, and a token that loses anything there gets
NaN logits instead, which the mask does remove.

PREFIX counts from the start of the sequence, and the gates between two tokens are the difference of theirs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import workspace
from .blocks import (
    BLOCK,
    EXTENT,
    PREFIX,
    PREFIX_LOW,
    SHORT_FIRST,
    SHORT_OFFSET,
    SHORT_STOP,
    Fields,
    field,
    plan_entry,
    sequence_fields,
)

LONGEST_SHORT = tl.constexpr(workspace.LONGEST_SHORT)
_RADIX = tl.constexpr(512)


class Run(NamedTuple):
    """The tokens of a tile that belong to short sequences, or to short padding."""

    first: tl.tensor
    stop: tl.tensor
    offset: tl.tensor
    """From a token to its place in the workspace. It holds for all the tokens of these sequences."""


class Extent(NamedTuple):
    """Where a token lies in its sequence."""

    position: tl.tensor
    length: tl.tensor
    real: tl.tensor
    """False for padding."""


@triton.jit
def pack_extent(position: tl.tensor, length: tl.tensor, real: tl.tensor) -> tl.tensor:
    """A whole number that float32 holds exactly."""
    tl.static_assert(LONGEST_SHORT < _RADIX, "a length must be one digit")
    return ((real.to(tl.int32) * _RADIX + length) * _RADIX + position).to(tl.float32)


@triton.jit
def unpack_extent(packed: tl.tensor) -> Extent:
    digits = packed.to(tl.int32)
    return Extent(digits % _RADIX, digits // _RADIX % _RADIX, digits >= _RADIX * _RADIX)


@triton.jit
def load_extent(sums: Fields, tokens: tl.tensor, live: tl.tensor | None = None) -> Extent:
    pointers = field(sums, EXTENT) + tokens
    return unpack_extent(tl.load(pointers) if live is None else tl.load(pointers, live, 0.0))


@triton.jit
def load_run(plan: tl.tensor, start: tl.tensor, slots: tl.tensor, TOKENS: tl.constexpr) -> Run:
    """Every head has the same runs, so the first head's plan holds them."""
    tl.static_assert(BLOCK % TOKENS == 0, "no tile may span two cells")
    entry = plan_entry(plan, tl.zeros_like(start), start // BLOCK, slots)
    first, stop = tl.load(entry + SHORT_FIRST), tl.load(entry + SHORT_STOP)
    return Run(tl.maximum(first, start), tl.minimum(stop, start + TOKENS), tl.load(entry + SHORT_OFFSET))


@triton.jit
def run_fields(array: tl.tensor, head: tl.tensor, run: Run, slots: tl.tensor, FIELDS: tl.constexpr) -> Fields:
    """To be indexed by the tokens of the row."""
    fields = sequence_fields(array, head, 0, slots, FIELDS, BLOCK)
    return Fields(fields.pointer + run.offset, fields.stride)


@triton.jit
def load_prefix(sums: Fields, tokens: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(field(sums, PREFIX) + tokens, live, 0.0), tl.load(field(sums, PREFIX_LOW) + tokens, live, 0.0)


@triton.jit
def first_visible_key(sums: Fields, query: tl.tensor, window: tl.tensor) -> tl.tensor:
    return query - tl.minimum(load_extent(sums, query).position, window - 1)


@triton.jit
def count_visible_keys(queries: Extent, window: tl.tensor) -> tl.tensor:
    return tl.where(queries.real, tl.minimum(queries.position + 1, window), 0)


@triton.jit
def only_finite(tile: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(tile) < float("inf"), tile, tl.zeros_like(tile))
