"""Which keys a query sees, by the causal limit, the window and the segments.

Query i has the *position* `i + causal_offset`, plus its segment's SHIFT. It sees the keys of its segment from there
back, `window` of them. So a window's right side is part of the offset.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.pairs import Pairs
from .segments import FIRST, LABEL, SCATTERED, SHIFT, STOP, segment_field
from .tile_lists import Mask, is_real


class Pattern(NamedTuple):
    queries: tl.tensor
    keys: tl.tensor
    causal_offset: tl.tensor
    window: tl.tensor | None
    query_segments: tl.tensor | None
    key_segments: tl.tensor | None
    """Both tables or neither. See `segments.py`."""


class Reach(NamedTuple):
    """The tokens of the other side that a tile meets."""

    first: tl.tensor
    stop: tl.tensor
    """None outside these two meets any of the tile's."""
    first_common: tl.tensor
    common_stop: tl.tensor
    """All between these two meet all of them."""


@triton.jit
def query_labels(pattern: Pattern, batch: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return segment_field(pattern.query_segments, batch, queries, pattern.queries, LABEL)


@triton.jit
def key_labels(pattern: Pattern, batch: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return segment_field(pattern.key_segments, batch, keys, pattern.keys, LABEL)


@triton.jit
def query_positions(pattern: Pattern, batch: tl.tensor, queries: tl.tensor) -> tl.tensor:
    positions = queries + pattern.causal_offset
    if pattern.query_segments is not None:
        positions += segment_field(pattern.query_segments, batch, queries, pattern.queries, SHIFT)
    return positions


@triton.jit
def real_queries(pattern: Pattern, mask: Mask | None, batch: tl.tensor, queries: tl.tensor) -> tl.tensor:
    real = is_real(mask, batch, queries, pattern.queries)
    if pattern.query_segments is not None:
        real &= query_labels(pattern, batch, queries) >= 0
    return real


@triton.jit
def real_keys(pattern: Pattern, mask: Mask | None, batch: tl.tensor, keys: tl.tensor) -> tl.tensor:
    real = is_real(mask, batch, keys, pattern.keys)
    first_position = pattern.causal_offset
    if pattern.key_segments is not None:
        real &= key_labels(pattern, batch, keys) >= 0
        first_position += segment_field(pattern.key_segments, batch, keys, pattern.keys, FIRST)
        first_position += segment_field(pattern.key_segments, batch, keys, pattern.keys, SHIFT)
    if pattern.window is not None:  # A cache's rows before the first query's window may be stale.
        real &= keys > first_position - pattern.window
    return real


@triton.jit
def sees(pattern: Pattern, pairs: Pairs) -> tl.tensor:
    positions = query_positions(pattern, pairs.batch, pairs.queries)
    visible = pairs.keys <= positions
    if pattern.window is not None:
        visible &= pairs.keys > positions - pattern.window
    if pattern.key_segments is not None:
        visible &= query_labels(pattern, pairs.batch, pairs.queries) == key_labels(pattern, pairs.batch, pairs.keys)
    return visible


@triton.jit
def _reach(
    table: tl.tensor | None,
    batch: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    length: tl.tensor,
    other_length: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
) -> Reach:
    """From the stretch that each token would meet if there were no segments."""
    firsts, stops = tl.maximum(firsts, 0), tl.maximum(tl.minimum(stops, other_length), 0)
    common_stops = stops
    if table is not None:
        firsts = tl.maximum(firsts, segment_field(table, batch, tokens, length, FIRST))
        stops = tl.minimum(stops, segment_field(table, batch, tokens, length, STOP))
        common_stops = tl.where(segment_field(table, batch, tokens, length, SCATTERED) == 0, stops, 0)
    meets = real & (firsts < stops)
    return Reach(
        tl.min(tl.where(meets, firsts, other_length), 0),
        tl.max(tl.where(meets, stops, 0), 0),
        tl.max(tl.where(real, firsts, 0), 0),
        tl.min(tl.where(real, common_stops, other_length), 0),
    )


@triton.jit
def reach_of_queries(pattern: Pattern, batch: tl.tensor, queries: tl.tensor, real: tl.tensor) -> Reach:
    stops = query_positions(pattern, batch, queries) + 1
    firsts = stops * 0 if pattern.window is None else stops - pattern.window
    return _reach(pattern.query_segments, batch, queries, real, pattern.queries, pattern.keys, firsts, stops)


@triton.jit
def reach_of_keys(pattern: Pattern, batch: tl.tensor, keys: tl.tensor, real: tl.tensor) -> Reach:
    firsts = keys - pattern.causal_offset
    if pattern.key_segments is not None:
        firsts -= segment_field(pattern.key_segments, batch, keys, pattern.keys, SHIFT)
    stops = firsts * 0 + pattern.queries if pattern.window is None else firsts + pattern.window
    return _reach(pattern.key_segments, batch, keys, real, pattern.keys, pattern.queries, firsts, stops)
