"""Sorts the tiles of a mask into whole, mixed and hidden ones, and tells a program which to visit.

A *mask* is the triple (pointer, 16 x batch stride, token stride), or `None` if every token is real. A *plan* is int32
`[B, PLAN_FIELDS, tiles + 1]`. Without a plan, every tile of a mask counts as mixed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PLAN_FIELDS = tl.constexpr(4)
WHOLE = tl.constexpr(0)  # The numbers of the tiles whose tokens are all real, in order.
MIXED = tl.constexpr(1)  # Likewise for the tiles with some real tokens. A partial last tile is never whole.
WHOLE_BEFORE = tl.constexpr(2)  # For each tile, how many whole ones precede it.
MIXED_BEFORE = tl.constexpr(3)

# rows[batch x head, field, query], which the first backward kernel leaves for the second
ROW_FIELDS = tl.constexpr(2)
LSE = tl.constexpr(0)  # To base 2, and +inf for a query that takes no part.
DELTA = tl.constexpr(1)  # out . grad_out - grad_lse


class Walk(NamedTuple):
    """Stretches of the two lists, and the *edge* tiles that the causal limit cuts."""

    batch: tl.tensor
    tiles: tl.tensor
    first_whole: tl.tensor
    whole_tiles: tl.tensor
    first_mixed: tl.tensor
    first_edge: tl.tensor
    edge_tiles: tl.tensor
    masked_tiles: tl.tensor
    """The edge tiles and the mixed ones."""


@triton.jit
def is_real(mask: tl.tuple | None, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    real = tokens < length
    if mask is not None:
        real = tl.load(mask[0] + batch.to(tl.int64) * (mask[1] >> 4) + tokens.to(tl.int64) * mask[2], real, 0) != 0
    return real


@triton.jit
def _field(plan: tl.tensor, batch: tl.tensor, tiles: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return plan + (batch.to(tl.int64) * PLAN_FIELDS + FIELD) * (tiles + 1)


@triton.jit(do_not_specialize=["length"])
def plan_kernel(mask: tl.tuple, plan: tl.tensor, length: tl.tensor, TILE: tl.constexpr, CHUNK: tl.constexpr) -> None:
    """One program owns one row of the mask."""
    batch, tiles = tl.program_id(0), tl.cdiv(length, TILE)
    whole_so_far, mixed_so_far = 0, 0
    for first in range(0, tiles + 1, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        real = tl.sum(is_real(mask, batch, tile[:, None] * TILE + tl.arange(0, TILE)[None, :], length).to(tl.int32), 1)
        whole, mixed = (real == TILE).to(tl.int32), ((real > 0) & (real < TILE)).to(tl.int32)
        whole_before = whole_so_far + tl.cumsum(whole, 0) - whole
        mixed_before = mixed_so_far + tl.cumsum(mixed, 0) - mixed
        tl.store(_field(plan, batch, tiles, WHOLE) + whole_before, tile, whole != 0)
        tl.store(_field(plan, batch, tiles, MIXED) + mixed_before, tile, mixed != 0)
        tl.store(_field(plan, batch, tiles, WHOLE_BEFORE) + tile, whole_before, tile <= tiles)
        tl.store(_field(plan, batch, tiles, MIXED_BEFORE) + tile, mixed_before, tile <= tiles)
        whole_so_far += tl.sum(whole)
        mixed_so_far += tl.sum(mixed)


@triton.jit
def _count_before(
    mask: tl.tuple | None,
    plan: tl.tensor | None,
    batch: tl.tensor,
    tile: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where `tile` falls in the two lists. Without a plan, both lists are 0, 1, 2 and so on."""
    if plan is not None:
        whole = tl.load(_field(plan, batch, tl.cdiv(length, TILE), WHOLE_BEFORE) + tile)
        mixed = tl.load(_field(plan, batch, tl.cdiv(length, TILE), MIXED_BEFORE) + tile)
    elif mask is None:
        whole, mixed = tl.minimum(tile, length // TILE), tl.maximum(tile, length // TILE)
    else:
        whole, mixed = tile * 0, tile
    return whole, mixed


@triton.jit
def _walk(
    mask: tl.tuple | None,
    plan: tl.tensor | None,
    batch: tl.tensor,
    uncut: tl.tuple,
    edge: tl.tuple,
    wanted: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> Walk:
    first_whole, first_mixed = _count_before(mask, plan, batch, uncut[0], length, TILE)
    whole_stop, mixed_stop = _count_before(mask, plan, batch, uncut[1], length, TILE)
    whole_tiles = tl.where(wanted, whole_stop - first_whole, 0)
    masked_tiles = tl.where(wanted, edge[1] - edge[0] + mixed_stop - first_mixed, 0)
    tiles = tl.cdiv(length, TILE)
    return Walk(batch, tiles, first_whole, whole_tiles, first_mixed, edge[0], edge[1] - edge[0], masked_tiles)


@triton.jit
def walk_keys(
    mask: tl.tuple | None,
    plan: tl.tensor | None,
    batch: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    keys: tl.tensor,
    reach: tl.tensor,
    SPEC: tl.constexpr,
) -> Walk:
    """The key tiles of the query tile at `start`, or none unless it is `wanted`. Query i sees keys up to i + reach."""
    tiles = tl.cdiv(keys, SPEC.block_keys)
    uncut = tl.minimum(tl.maximum(start + reach + 1, 0) // SPEC.block_keys, tiles)
    seen = tl.minimum(tl.cdiv(tl.maximum(start + reach + SPEC.block_queries, 0), SPEC.block_keys), tiles)
    return _walk(mask, plan, batch, (uncut * 0, uncut), (uncut, seen), wanted, keys, SPEC.block_keys)


@triton.jit
def walk_queries(
    mask: tl.tuple | None,
    plan: tl.tensor | None,
    batch: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    queries: tl.tensor,
    reach: tl.tensor,
    SPEC: tl.constexpr,
) -> Walk:
    """The query tiles of the key tile at `start`."""
    tiles = tl.cdiv(queries, SPEC.block_queries)
    seeing = tl.minimum(tl.maximum(start - reach, 0) // SPEC.block_queries, tiles)
    uncut = tl.minimum(tl.cdiv(tl.maximum(start - reach + SPEC.block_keys - 1, 0), SPEC.block_queries), tiles)
    return _walk(mask, plan, batch, (uncut, tiles), (seeing, uncut), wanted, queries, SPEC.block_queries)


@triton.jit
def whole_tile(plan: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The number of the walk's whole tile `index`. One past the last may be asked for, and is meaningless."""
    tile = walk.first_whole + index
    if plan is not None:
        tile = tl.load(_field(plan, walk.batch, walk.tiles, WHOLE) + tile)
    return tile


@triton.jit
def masked_tile(plan: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """Likewise for the tiles that need a mask."""
    tile = walk.first_mixed + index - walk.edge_tiles
    if plan is not None:
        tile = tl.load(_field(plan, walk.batch, walk.tiles, MIXED) + tile, index >= walk.edge_tiles)
    return tl.where(index < walk.edge_tiles, walk.first_edge + index, tile)


@triton.jit
def any_tile(plan: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The tiles that need a mask, and then the whole ones."""
    if index < walk.masked_tiles:
        tile = masked_tile(plan, walk, index)
    else:
        tile = whole_tile(plan, walk, index - walk.masked_tiles)
    return tile


@triton.jit
def row_field(rows: tl.tensor, batch_head: tl.tensor, row_length: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return rows + (batch_head.to(tl.int64) * ROW_FIELDS + FIELD) * row_length
