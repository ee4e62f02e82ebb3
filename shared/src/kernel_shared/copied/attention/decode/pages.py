"""Finds a request's tokens in its caches, which are `[pages, P, ...]`. Without a table, request b has page b."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import Head, View, load_rows

NO_PAGE = tl.constexpr(-1)
UNSPECIALIZED = ["block_table", "table_stride", "pages", "page_bits"]


class Pool(NamedTuple):
    block_table: tl.tensor | None
    """Its rows are contiguous."""
    table_stride: tl.tensor
    pages: tl.tensor
    page_bits: tl.tensor
    """The logarithm of P, rounded up. P is a power of two unless a request has only one page."""


@triton.jit
def find_pages(pool: Pool, request: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """NO_PAGE for a token that is not `wanted`, or whose page lies outside the pool."""
    if pool.block_table is None:
        pages = tl.where(wanted, request, NO_PAGE)
    else:
        row = pool.block_table + request.to(tl.int64) * pool.table_stride
        listed = tl.load(row + (positions >> pool.page_bits), wanted, NO_PAGE)
        pages = tl.where((listed >= 0) & (listed < pool.pages), listed, NO_PAGE).to(tl.int32)
    return pages


@triton.jit
def page_rows(pool: Pool, positions: tl.tensor) -> tl.tensor:
    if pool.block_table is not None:
        positions &= ~(-1 << pool.page_bits)
    return positions


@triton.jit
def _scaled(indices: tl.tensor, stride: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """As `tiles.head_of` multiplies, but in one instruction if the stride has 32 bits. This runs for every key."""
    return tl.cast(indices, tl.int64) * tl.cast(stride // ALIGNMENT * ALIGNMENT, tl.int64)


@triton.jit
def load_tokens(
    cache: View,
    head: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """A token that is not `live` is not read, and comes back zero."""
    pointers = cache.pointer + _scaled(head, cache.head_stride, CONFIG.alignment)
    pointers += _scaled(pages, cache.batch_stride, CONFIG.alignment) + _scaled(
        rows, cache.token_stride, CONFIG.alignment
    )
    return load_rows(Head(pointers, 0, tl.cast(cache.feature_stride, tl.int64), 0, 0, 0), None, live, SIZE, WIDTH)


@triton.jit
def load_gates(
    g: View, pool: Pool, request: tl.tensor, heads: tl.tensor, positions: tl.tensor, wanted: tl.tensor, seen: tl.tensor
) -> tl.tensor:
    """In their own dtype, so that nothing waits for them yet. Those of hidden tokens are 0.

    `wanted` has the shape of `positions`. With `heads` and `seen`, they broadcast to the result's.
    """
    pages = find_pages(pool, request, positions, wanted)
    tokens = pages.to(tl.int64) * g.batch_stride + page_rows(pool, positions).to(tl.int64) * g.token_stride
    return tl.load(g.pointer + heads.to(tl.int64) * g.head_stride + tokens, (pages != NO_PAGE) & seen, 0.0)
