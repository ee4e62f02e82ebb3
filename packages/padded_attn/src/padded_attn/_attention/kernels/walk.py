"""Tells a program which tiles of the other side to visit, from the causal limit and a mask's tile lists."""

from typing import NamedTuple

import triton
import triton.language as tl

from .tile_lists import MIXED, MIXED_BEFORE, WHOLE, WHOLE_BEFORE, Mask, list_field

UNSPECIALIZED = ["batch_heads", "heads", "group", "queries", "keys", "causal_offset", "wave"]
"""Triton would compile anew when one became 1 or a multiple of 16. In a tuple that could not be prevented."""


class Sizes(NamedTuple):
    batch_heads: tl.tensor
    heads: tl.tensor
    group: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    causal_offset: tl.tensor
    """Query i sees the keys up to i + causal_offset."""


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
def is_in_order(queries: tl.tensor, keys: tl.tensor, causal_offset: tl.tensor) -> tl.tensor:
    """Whether the causal limit lets each query see each key. The two broadcast."""
    return keys <= queries + causal_offset


@triton.jit
def _count_before(
    mask: Mask | None,
    lists: tl.tensor | None,
    batch: tl.tensor,
    tile: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where `tile` falls in the two lists. Without lists, both are 0, 1, 2 and so on."""
    if lists is not None:
        whole = tl.load(list_field(lists, batch, tl.cdiv(length, TILE), WHOLE_BEFORE) + tile)
        mixed = tl.load(list_field(lists, batch, tl.cdiv(length, TILE), MIXED_BEFORE) + tile)
    elif mask is None:
        whole, mixed = tl.minimum(tile, length // TILE), tl.maximum(tile, length // TILE)
    else:
        whole, mixed = tile * 0, tile
    return whole, mixed


@triton.jit
def _walk(
    mask: Mask | None,
    lists: tl.tensor | None,
    batch: tl.tensor,
    first_uncut: tl.tensor,
    uncut_stop: tl.tensor,
    first_edge: tl.tensor,
    edge_stop: tl.tensor,
    wanted: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> Walk:
    first_whole, first_mixed = _count_before(mask, lists, batch, first_uncut, length, TILE)
    whole_stop, mixed_stop = _count_before(mask, lists, batch, uncut_stop, length, TILE)
    whole_tiles = tl.where(wanted, whole_stop - first_whole, 0)
    masked_tiles = tl.where(wanted, edge_stop - first_edge + mixed_stop - first_mixed, 0)
    tiles = tl.cdiv(length, TILE)
    return Walk(batch, tiles, first_whole, whole_tiles, first_mixed, first_edge, edge_stop - first_edge, masked_tiles)


@triton.jit
def walk_keys(
    mask: Mask | None,
    lists: tl.tensor | None,
    batch: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    keys: tl.tensor,
    causal_offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    """The key tiles of the query tile at `start`, or none unless it is `wanted`."""
    tiles = tl.cdiv(keys, CONFIG.block_keys)
    uncut = tl.minimum(tl.maximum(start + causal_offset + 1, 0) // CONFIG.block_keys, tiles)
    seen = tl.minimum(tl.cdiv(tl.maximum(start + causal_offset + CONFIG.block_queries, 0), CONFIG.block_keys), tiles)
    return _walk(mask, lists, batch, uncut * 0, uncut, uncut, seen, wanted, keys, CONFIG.block_keys)


@triton.jit
def walk_queries(
    mask: Mask | None,
    lists: tl.tensor | None,
    batch: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    queries: tl.tensor,
    causal_offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    """The query tiles of the key tile at `start`."""
    tiles = tl.cdiv(queries, CONFIG.block_queries)
    seeing = tl.minimum(tl.maximum(start - causal_offset, 0) // CONFIG.block_queries, tiles)
    uncut = tl.minimum(
        tl.cdiv(tl.maximum(start - causal_offset + CONFIG.block_keys - 1, 0), CONFIG.block_queries), tiles
    )
    return _walk(mask, lists, batch, uncut, tiles, seeing, uncut, wanted, queries, CONFIG.block_queries)


@triton.jit
def whole_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The number of the walk's whole tile `index`. One past the last may be asked for, and is meaningless."""
    tile = walk.first_whole + index
    if lists is not None:
        tile = tl.load(list_field(lists, walk.batch, walk.tiles, WHOLE) + tile)
    return tile


@triton.jit
def masked_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """Likewise for the tiles that need a mask."""
    tile = walk.first_mixed + index - walk.edge_tiles
    if lists is not None:
        tile = tl.load(list_field(lists, walk.batch, walk.tiles, MIXED) + tile, index >= walk.edge_tiles)
    return tl.where(index < walk.edge_tiles, walk.first_edge + index, tile)


@triton.jit
def any_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The tiles that need a mask, and then the whole ones."""
    if index < walk.masked_tiles:
        tile = masked_tile(lists, walk, index)
    else:
        tile = whole_tile(lists, walk, index - walk.masked_tiles)
    return tile
