"""Tells a program which tiles of the other side to visit, from the pattern and that side's mask.

A mask's tiles come from its lists, if they were made. A brief call saves that launch, and each program finds the first
and the last real token for itself. The tiles between are whole if there is no hole, and otherwise count as mixed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.splits import share_of
from .pattern import Pattern, Reach, reach_of_keys, reach_of_queries
from .tile_lists import MIXED, MIXED_BEFORE, WHOLE, WHOLE_BEFORE, Mask, is_real, list_field

UNSPECIALIZED = [
    "batch_heads",
    "heads",
    "group",
    "queries",
    "keys",
    "causal_offset",
    "window",
    "wave",
    "splits",
    "listed",
]
"""Triton would compile anew when one became 1 or a multiple of 16. In a tuple that could not be prevented."""

SCANNED_TOKENS = tl.constexpr(1024)
"""How much of a mask a portable program reads at once."""


class Sizes(NamedTuple):
    batch_heads: tl.tensor
    heads: tl.tensor
    group: tl.tensor
    pattern: Pattern


class Survey(NamedTuple):
    """What is known of the tiles of one row of a mask."""

    batch: tl.tensor
    tiles: tl.tensor
    listed: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    """No tile outside these two has a real token."""
    first_whole: tl.tensor
    whole_stop: tl.tensor
    """Unless they are listed, the whole tiles are those between these two, and the others are mixed."""


class Walk(NamedTuple):
    """Stretches of the whole and the mixed tiles, and the *edge* tiles that the pattern cuts."""

    survey: Survey
    first_whole: tl.tensor
    whole_tiles: tl.tensor
    first_mixed: tl.tensor
    first_edge: tl.tensor
    edge_tiles: tl.tensor
    masked_tiles: tl.tensor
    """The edge tiles and the mixed ones."""
    first_skipped: tl.tensor
    skipped: tl.tensor
    """If the pattern cuts at both ends, the uncut tiles lie in the midst of the edge tiles, which skip them."""


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def survey_mask(
    mask: Mask | None, listed: tl.tensor, batch: tl.tensor, length: tl.tensor, lanes: tl.tensor, TILE: tl.constexpr
) -> Survey:
    """`lanes` is any `arange`."""
    low, high, count = length * 0, length, length
    if mask is not None and listed == 0:
        low, high, count = length, length * 0, length * 0
        for first in range(0, length, lanes.shape[0]):
            tokens = first + lanes
            real = is_real(mask, batch, tokens, length)
            low = tl.minimum(low, tl.min(tl.where(real, tokens, length), 0))
            high = tl.maximum(high, tl.max(tl.where(real, tokens + 1, 0), 0))
            count += tl.sum(real.to(tl.int32), 0)
        low = tl.minimum(low, high)
    first_whole = tl.cdiv(low, TILE)
    whole_stop = tl.where(count == high - low, tl.maximum(high // TILE, first_whole), first_whole)
    return Survey(batch, tl.cdiv(length, TILE), listed, low // TILE, tl.cdiv(high, TILE), first_whole, whole_stop)


@triton.jit
def _from_list(
    lists: tl.tensor | None, survey: Survey, FIELD: tl.constexpr, index: tl.tensor, unlisted: tl.tensor
) -> tl.tensor:
    if lists is not None:
        unlisted = tl.load(list_field(lists, survey.batch, survey.tiles, FIELD) + index, survey.listed != 0, unlisted)
    return unlisted


@triton.jit
def _count_before(lists: tl.tensor | None, survey: Survey, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many whole tiles precede `tile`, and how many mixed ones."""
    whole = _clamp(tile, survey.first_whole, survey.whole_stop) - survey.first_whole
    mixed = _clamp(tile, survey.first, survey.stop) - survey.first - whole
    return _from_list(lists, survey, WHOLE_BEFORE, tile, whole), _from_list(lists, survey, MIXED_BEFORE, tile, mixed)


@triton.jit
def count_visited_before(lists: tl.tensor | None, survey: Survey, tile: tl.tensor) -> tl.tensor:
    whole, mixed = _count_before(lists, survey, tile)
    return whole + mixed


@triton.jit
def _walk(
    lists: tl.tensor | None,
    survey: Survey,
    first_uncut: tl.tensor,
    uncut_stop: tl.tensor,
    first_edge: tl.tensor,
    edge_stop: tl.tensor,
    wanted: tl.tensor,
    BOTH_ENDS: tl.constexpr,
) -> Walk:
    first_whole, first_mixed = _count_before(lists, survey, first_uncut)
    whole_stop, mixed_stop = _count_before(lists, survey, uncut_stop)
    first_edge = _clamp(first_edge, survey.first, survey.stop)
    edge_tiles = _clamp(edge_stop, survey.first, survey.stop) - first_edge
    first_skipped, skipped = 0, 0
    if BOTH_ENDS:
        first_skipped = _clamp(first_uncut, survey.first, survey.stop)
        skipped = _clamp(uncut_stop, survey.first, survey.stop) - first_skipped
        edge_tiles -= skipped
    whole_tiles = tl.where(wanted, whole_stop - first_whole, 0)
    masked_tiles = tl.where(wanted, edge_tiles + mixed_stop - first_mixed, 0)
    return Walk(
        survey, first_whole, whole_tiles, first_mixed, first_edge, edge_tiles, masked_tiles, first_skipped, skipped
    )


@triton.jit
def _walk_reach(lists: tl.tensor | None, survey: Survey, reach: Reach, TILE: tl.constexpr) -> Walk:
    first = reach.first // TILE
    stop = tl.maximum(tl.cdiv(reach.stop, TILE), first)
    first_uncut = _clamp(tl.cdiv(reach.first_common, TILE), first, stop)
    uncut_stop = _clamp(reach.common_stop // TILE, first_uncut, stop)
    return _walk(lists, survey, first_uncut, uncut_stop, first, stop, reach.first < reach.stop, True)


@triton.jit
def count_seen_tiles(
    last_query: tl.tensor, causal_offset: tl.tensor, tiles: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """How many of the key `tiles` the causal limit leaves to the queries up to `last_query`."""
    return tl.minimum(tl.cdiv(tl.maximum(last_query + causal_offset + 1, 0), TILE), tiles)


@triton.jit
def walk_keys(
    lists: tl.tensor | None,
    survey: Survey,
    pattern: Pattern,
    queries: tl.tensor,
    real: tl.tensor,
    first_query: tl.tensor,
    last_query: tl.tensor,
    wanted: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    """The key tiles of a tile of `queries`, or none unless it is `wanted`, as it must be if any is `real`."""
    if pattern.window is None and pattern.key_segments is None:  # The tile's ends then say all, with no reduction.
        uncut = tl.minimum(tl.maximum(first_query + pattern.causal_offset + 1, 0) // CONFIG.block_keys, survey.tiles)
        seen = count_seen_tiles(last_query, pattern.causal_offset, survey.tiles, CONFIG.block_keys)
        walk = _walk(lists, survey, uncut * 0, uncut, uncut, seen, wanted, False)
    else:
        walk = _walk_reach(lists, survey, reach_of_queries(pattern, survey.batch, queries, real), CONFIG.block_keys)
    return walk


@triton.jit
def walk_queries(
    lists: tl.tensor | None,
    survey: Survey,
    pattern: Pattern,
    keys: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    """Likewise the query tiles of the tile of `keys`, which begins at `start`."""
    if pattern.window is None and pattern.key_segments is None:
        seeing = tl.minimum(tl.maximum(start - pattern.causal_offset, 0) // CONFIG.block_queries, survey.tiles)
        uncut = tl.cdiv(tl.maximum(start - pattern.causal_offset + CONFIG.block_keys - 1, 0), CONFIG.block_queries)
        uncut = tl.minimum(uncut, survey.tiles)
        walk = _walk(lists, survey, uncut, survey.tiles, seeing, uncut, wanted, False)
    else:
        walk = _walk_reach(lists, survey, reach_of_keys(pattern, survey.batch, keys, real), CONFIG.block_queries)
    return walk


@triton.jit
def share_of_walk(walk: Walk, split: tl.tensor, splits: tl.tensor) -> Walk:
    """A stretch of the tiles, in the order of `any_tile`."""
    first, tiles = share_of(walk.masked_tiles + walk.whole_tiles, split, splits)
    passed_masked = tl.minimum(first, walk.masked_tiles)
    passed_edge = tl.minimum(passed_masked, walk.edge_tiles)
    masked_tiles = tl.minimum(tiles, walk.masked_tiles - passed_masked)
    return Walk(
        walk.survey,
        walk.first_whole + first - passed_masked,
        tiles - masked_tiles,
        walk.first_mixed + passed_masked - passed_edge,
        walk.first_edge + passed_edge,
        walk.edge_tiles - passed_edge,
        masked_tiles,
        walk.first_skipped,
        walk.skipped,
    )


@triton.jit
def whole_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The number of the walk's whole tile `index`. One past the last may be asked for, and is meaningless."""
    index += walk.first_whole
    return _from_list(lists, walk.survey, WHOLE, index, walk.survey.first_whole + index)


@triton.jit
def masked_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """Likewise for the tiles that need a mask."""
    survey, mixed = walk.survey, walk.first_mixed + tl.maximum(index - walk.edge_tiles, 0)
    tile = survey.first + mixed
    tile += tl.where(tile < survey.first_whole, 0, survey.whole_stop - survey.first_whole)
    edge = walk.first_edge + index
    edge += tl.where(edge < walk.first_skipped, 0, walk.skipped)
    return tl.where(index < walk.edge_tiles, edge, _from_list(lists, survey, MIXED, mixed, tile))


@triton.jit
def any_tile(lists: tl.tensor | None, walk: Walk, index: tl.tensor) -> tl.tensor:
    """The tiles that need a mask, and then the whole ones."""
    if index < walk.masked_tiles:
        tile = masked_tile(lists, walk, index)
    else:
        tile = whole_tile(lists, walk, index - walk.masked_tiles)
    return tile
