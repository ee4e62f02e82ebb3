"""Sorts the tiles of a mask into whole, mixed and hidden ones.

A mask's *lists*, for one size of tile, are int32 `[B, LIST_FIELDS, tiles + 1]`. A brief call goes without: see
`walk.py`. A mask is `None` if every token is real.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.schedule import clear_schedule

LIST_FIELDS = tl.constexpr(4)
WHOLE = tl.constexpr(0)  # The numbers of the tiles whose tokens are all real, in order.
MIXED = tl.constexpr(1)  # Likewise for the tiles with some real tokens. A partial last tile is never whole.
WHOLE_BEFORE = tl.constexpr(2)  # For each tile, how many whole ones precede it.
MIXED_BEFORE = tl.constexpr(3)

_CHUNK_TOKENS = tl.constexpr(4096)


class Mask(NamedTuple):
    pointer: tl.tensor
    batch_stride_times_16: tl.tensor
    """Always a multiple of 16, or Triton would compile anew for some lengths."""
    token_stride: tl.tensor


class Listing(NamedTuple):
    mask: Mask
    lists: tl.tensor
    tile: tl.constexpr


@triton.jit
def is_real(mask: Mask | None, batch: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    real = tokens < length
    if mask is not None:
        row = mask.pointer + batch.to(tl.int64) * (mask.batch_stride_times_16 >> 4)
        # The branch hides the load from matmuls that depend on it. Outside Hopper, Triton would take a mask of bytes
        # for an 8-bit operand, and lay the matmuls out differently, so that the mask's dtype changed the rounding.
        if length > 0:
            real = tl.load(row + tokens.to(tl.int64) * mask.token_stride, real, 0) != 0
    return real


@triton.jit
def list_field(lists: tl.tensor, batch: tl.tensor, tiles: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return lists + (batch.to(tl.int64) * LIST_FIELDS + FIELD) * (tiles + 1)


@triton.jit
def _list_tiles(mask: Mask, lists: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> None:
    tl.static_assert(_CHUNK_TOKENS % TILE == 0, "a step must take whole tiles")
    CHUNK: tl.constexpr = _CHUNK_TOKENS // TILE
    batch, tiles = tl.program_id(0), tl.cdiv(length, TILE)
    whole_so_far, mixed_so_far = 0, 0
    for first in range(0, tiles + 1, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        real = tl.sum(is_real(mask, batch, tile[:, None] * TILE + tl.arange(0, TILE)[None, :], length).to(tl.int32), 1)
        whole, mixed = (real == TILE).to(tl.int32), ((real > 0) & (real < TILE)).to(tl.int32)
        whole_before = whole_so_far + tl.cumsum(whole, 0) - whole
        mixed_before = mixed_so_far + tl.cumsum(mixed, 0) - mixed
        tl.store(list_field(lists, batch, tiles, WHOLE) + whole_before, tile, whole != 0)
        tl.store(list_field(lists, batch, tiles, MIXED) + mixed_before, tile, mixed != 0)
        tl.store(list_field(lists, batch, tiles, WHOLE_BEFORE) + tile, whole_before, tile <= tiles)
        tl.store(list_field(lists, batch, tiles, MIXED_BEFORE) + tile, mixed_before, tile <= tiles)
        whole_so_far += tl.sum(whole)
        mixed_so_far += tl.sum(mixed)


@triton.jit(do_not_specialize=["keys", "queries", "schedule_size"])
def tile_lists_kernel(
    of_keys: tl.tuple,
    of_queries: tl.tuple,
    keys: tl.tensor,
    queries: tl.tensor,
    schedule: tl.tensor,
    schedule_size: tl.tensor,
) -> None:
    """One program owns one row of the batch, for one `Listing` of the two tuples."""
    await_earlier_kernels()
    if tl.program_id(1) == 0:
        clear_schedule(schedule, schedule_size)
    for index in tl.static_range(len(of_keys)):
        if tl.program_id(1) == index:
            _list_tiles(of_keys[index].mask, of_keys[index].lists, keys, of_keys[index].tile)
    for index in tl.static_range(len(of_queries)):
        if tl.program_id(1) == len(of_keys) + index:
            _list_tiles(of_queries[index].mask, of_queries[index].lists, queries, of_queries[index].tile)
