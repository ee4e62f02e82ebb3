"""Turns segment ids, or the boundaries of packed sequences, into one form: a *table* for the tokens of each side.

A table is int32 `[B, SEGMENT_FIELDS, tokens]`. One program fills it for one block of tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels

SEGMENT_FIELDS = tl.constexpr(5)
LABEL = tl.constexpr(0)  # A query sees only keys with its own. It is negative for a token that takes no part.
FIRST = tl.constexpr(1)
STOP = tl.constexpr(2)  # The other side's tokens with that label lie between these two.
SCATTERED = tl.constexpr(3)  # Whether others do too.
SHIFT = tl.constexpr(4)  # Moves the segment's queries, so that its last one stands at its last key.

BLOCK = tl.constexpr(128)
_SCANNED_BLOCKS = tl.constexpr(128)
SUMMARY_WORDS = tl.constexpr(3)
_LARGEST = tl.constexpr(2**31 - 1)


class Ids(NamedTuple):
    pointer: tl.tensor
    batch_stride_times_16: tl.tensor
    """Always a multiple of 16, or Triton would compile anew for some lengths."""
    token_stride: tl.tensor


@triton.jit
def _field(table: tl.tensor, batch: tl.tensor, length: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return table + (batch.to(tl.int64) * SEGMENT_FIELDS + FIELD) * length


@triton.jit
def segment_field(
    table: tl.tensor, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    return tl.load(_field(table, batch, length, FIELD) + tokens, tokens < length, -1 if FIELD == LABEL else 0)


@triton.jit
def _store_fields(table: tl.tensor, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor, fields: tl.tuple) -> None:
    for field in tl.static_range(SEGMENT_FIELDS):
        tl.store(_field(table, batch, length, field) + tokens, fields[field], tokens < length)


@triton.jit
def _load_ids(ids: Ids, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A token beyond either end repeats the id there."""
    row = ids.pointer + batch.to(tl.int64) * (ids.batch_stride_times_16 >> 4)
    return tl.load(row + tl.minimum(tl.maximum(tokens, 0), length - 1).to(tl.int64) * ids.token_stride)


@triton.jit
def _starts_run(ids: Ids, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (tokens == 0) | (_load_ids(ids, batch, tokens, length) != _load_ids(ids, batch, tokens - 1, length))


@triton.jit
def _own_block(length: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, the blocks of a batch row, and the tokens."""
    blocks = tl.cdiv(length, BLOCK)
    return tl.program_id(0) // blocks, blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["length"])
def summarize_ids_kernel(ids: Ids, summaries: tl.tensor, length: tl.tensor) -> None:
    """Of the ids whose runs start or end in a block: the least, the greatest, and whether any lies between.

    Their low 32 bits will do.
    """
    await_earlier_kernels()
    batch, _, tokens = _own_block(length)
    own = _load_ids(ids, batch, tokens, length).to(tl.int32)
    ends_run = (tokens == length - 1) | _starts_run(ids, batch, tokens + 1, length)
    at_boundary = _starts_run(ids, batch, tokens, length) | ends_run
    least, greatest = (
        tl.min(tl.where(at_boundary, own, _LARGEST), 0),
        tl.max(tl.where(at_boundary, own, -_LARGEST - 1), 0),
    )
    summary = summaries + SUMMARY_WORDS * tl.program_id(0)
    tl.store(summary, least)
    tl.store(summary + 1, greatest)
    tl.store(summary + 2, tl.max(((own > least) & (own < greatest)).to(tl.int32), 0))


@triton.jit(do_not_specialize=["length"])
def table_from_ids_kernel(ids: Ids, summaries: tl.tensor, table: tl.tensor, length: tl.tensor) -> None:
    """Compares its tokens with each block whose summary shows that a run of theirs may start or end there."""
    await_earlier_kernels()
    batch, blocks, tokens = _own_block(length)
    own = _load_ids(ids, batch, tokens, length)
    low_bits = own.to(tl.int32)[:, None]
    first, last, runs = tokens, tokens, tokens * 0
    for scanned in range(0, blocks, _SCANNED_BLOCKS):
        numbers = scanned + tl.arange(0, _SCANNED_BLOCKS)
        summary, exists = summaries + SUMMARY_WORDS * (batch * blocks + numbers), numbers < blocks
        least, greatest = tl.load(summary, exists, 0)[None, :], tl.load(summary + 1, exists, 0)[None, :]
        between = (tl.load(summary + 2, exists, 0) != 0)[None, :] & (low_bits > least) & (low_bits < greatest)
        overlaps = exists & (tl.max((between | (low_bits == least) | (low_bits == greatest)).to(tl.int32), 0) != 0)
        number = scanned - 1
        for _ in range(tl.sum(overlaps.to(tl.int32), 0)):
            number = tl.min(tl.where(overlaps & (numbers > number), numbers, blocks), 0)
            others = number * BLOCK + tl.arange(0, BLOCK)[None, :]
            equal = (own[:, None] == _load_ids(ids, batch, others, length)) & (others < length)
            first = tl.minimum(first, tl.min(tl.where(equal, others, length), 1))
            last = tl.maximum(last, tl.max(tl.where(equal, others, 0), 1))
            runs += tl.sum((equal & _starts_run(ids, batch, others, length)).to(tl.int32), 1)
    _store_fields(table, batch, tokens, length, (first, first, last + 1, (runs > 1).to(tl.int32), tokens * 0))


@triton.jit
def _boundary(starts: tl.tensor, numbers: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Whatever the caller's values are, this lies within the tokens."""
    return tl.minimum(tl.maximum(tl.load(starts + numbers), 0), length).to(tl.int32)


@triton.jit
def _table_from_boundaries(
    table: tl.tensor,
    starts: tl.tensor,
    length: tl.tensor,
    other_starts: tl.tensor,
    other_length: tl.tensor,
    sequences: tl.tensor,
    OF_QUERIES: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # A binary search for the last boundary at or before each token.
    number, candidates = tokens * 0, sequences + 1
    while candidates > 1:
        middle = number + candidates // 2
        number = tl.where(_boundary(starts, middle, length) <= tokens, middle, number)
        candidates -= candidates // 2
    inside = (_boundary(starts, number, length) <= tokens) & (number < sequences)
    following = tl.minimum(number + 1, sequences)
    first, stop = _boundary(other_starts, number, other_length), _boundary(other_starts, following, other_length)
    shift = (stop - other_length) - (_boundary(starts, following, length) - length)
    if not OF_QUERIES:
        inside &= first < stop
    fields = (tl.where(inside, number, -1), first, stop, tokens * 0, shift if OF_QUERIES else -shift)
    _store_fields(table, length * 0, tokens, length, fields)


@triton.jit(do_not_specialize=["queries", "keys", "sequences"])
def tables_from_boundaries_kernel(
    query_table: tl.tensor,
    key_table: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sequences: tl.tensor,
) -> None:
    await_earlier_kernels()
    if tl.program_id(1) == 0:
        _table_from_boundaries(query_table, cu_seqlens_q, queries, cu_seqlens_k, keys, sequences, True)
    else:
        _table_from_boundaries(key_table, cu_seqlens_k, keys, cu_seqlens_q, queries, sequences, False)
