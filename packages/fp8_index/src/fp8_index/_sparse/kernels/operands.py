"""Finds queries and selected keys in memory. `CONFIG` is a `Config`.

Tiles have sizes that are powers of two. So features come as two *parts*: those that are also values, and the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._cache.kernels.e4m3 import as_matmul_operand
from .. import cache_format

UNSPECIALIZED = ["pool_rows", "picks"]
GROUP_SIZE = tl.constexpr(cache_format.GROUP_SIZE)
SCALES_OFFSET = tl.constexpr(cache_format.SCALES_OFFSET)
ROTARY_OFFSET = tl.constexpr(cache_format.ROTARY_OFFSET)


class Config(NamedTuple):
    heads: int
    block_heads: int
    block_keys: int
    value_size: int
    value_width: int
    """`value_size`, padded to one that `tl.dot` takes."""
    rest_size: int
    rest_width: int
    page_size: int
    """0 unless the pool has gaps between its pages."""
    has_fp8: bool
    precision: str = "ieee"
    # The fields of a `Pipeline`, for the Hopper kernel.
    stages: int = 0
    scorer_registers: int = 0


class View(NamedTuple):
    """Of `[M, H, features]`, or of a pool `[pages, P, features]`."""

    pointer: tl.tensor
    outer_stride: tl.tensor
    inner_stride: tl.tensor
    feature_stride: tl.tensor


class Table(NamedTuple):
    """Of `[M, columns]`."""

    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def load_columns(table: Table, query: tl.tensor, columns: tl.tensor, live: tl.tensor, other: tl.tensor) -> tl.tensor:
    row = table.pointer + tl.cast(query, tl.int64) * table.row_stride
    return tl.load(row + columns.to(tl.int64) * table.column_stride, live, other)


@triton.jit
def load_indices(indices: Table, query: tl.tensor, columns: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return load_columns(indices, query, columns, columns < stop, -1)


@triton.jit
def in_pool(slots: tl.tensor, pool_rows: tl.tensor) -> tl.tensor:
    return (slots >= 0) & (slots < pool_rows)


@triton.jit
def locate_keys(pool: View, slots: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    if PAGE_SIZE == 0:
        rows = pool.pointer + slots.to(tl.int64) * pool.inner_stride
    else:
        rows = pool.pointer + (slots // PAGE_SIZE).to(tl.int64) * pool.outer_stride
        rows += (slots % PAGE_SIZE).to(tl.int64) * pool.inner_stride
    return rows


@triton.jit
def locate_heads(view: View, query: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return view.pointer + tl.cast(query, tl.int64) * view.outer_stride + heads.to(tl.int64) * view.inner_stride


@triton.jit
def load_features(
    view: View, rows: tl.tensor, live: tl.tensor, first: tl.tensor, STOP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A row that is not `live` is not read, and comes back zero."""
    features = (first + tl.arange(0, WIDTH))[None, :]
    return tl.load(rows[:, None] + features.to(tl.int64) * view.feature_stride, live[:, None] & (features < STOP), 0)


@triton.jit
def load_parts(view: View, rows: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = (load_features(view, rows, live, 0, CONFIG.value_size, CONFIG.value_width),)
    if CONFIG.rest_size > 0:
        STOP: tl.constexpr = CONFIG.value_size + CONFIG.rest_size
        parts += (load_features(view, rows, live, CONFIG.value_size, STOP, CONFIG.rest_width),)
    return parts


@triton.jit
def store_part(rows: tl.tensor, live: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    """To contiguous features."""
    features = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + features, tile.to(rows.dtype.element_ty), live[:, None] & (features < SIZE))


@triton.jit
def widen_e4m3(codes: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.has_fp8:
        codes = codes.to(tl.float8e4nv, bitcast=True)
    return as_matmul_operand(codes).to(tl.float32)


@triton.jit
def load_latents(
    pool: View, rows: tl.tensor, live: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """From an FP8 cache, in float32."""
    GROUPS: tl.constexpr = (WIDTH + GROUP_SIZE - 1) // GROUP_SIZE
    codes = load_features(pool, rows, live, first, CONFIG.value_size, WIDTH)
    own_scales = (rows + SCALES_OFFSET).to(tl.pointer_type(tl.float32), bitcast=True) + first // GROUP_SIZE
    scales = tl.load(own_scales[:, None] + tl.arange(0, GROUPS)[None, :], live[:, None], 0.0)
    groups = widen_e4m3(codes, CONFIG).reshape(rows.shape[0], GROUPS, WIDTH // GROUPS)
    return (groups * scales[:, :, None]).reshape(codes.shape)


@triton.jit
def load_rotary(pool: View, rows: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Likewise."""
    rotary = (rows + ROTARY_OFFSET).to(tl.pointer_type(tl.bfloat16), bitcast=True)
    return load_features(pool, rotary, live, 0, CONFIG.rest_size, CONFIG.rest_width).to(tl.float32)


@triton.jit
def load_keys(pool: View, slots: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    rows = locate_keys(pool, slots, CONFIG.page_size)
    if pool.pointer.dtype.element_ty == tl.uint8:
        latents = load_latents(pool, rows, live, 0, CONFIG.value_width, CONFIG)
        parts = (latents.to(DTYPE), load_rotary(pool, rows, live, CONFIG).to(DTYPE))
    else:
        parts = load_parts(pool, rows, live, CONFIG)
    return parts


@triton.jit
def multiply_parts(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Each row of `left` times each row of `right`."""
    products = tl.dot(left[0], right[0].T)
    if len(left) > 1:
        products = tl.dot(left[1], right[1].T, products)
    return products


@triton.jit
def find_heads(number: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A query and its first head. Those that run together read the same keys."""
    BLOCKS: tl.constexpr = (CONFIG.heads + CONFIG.block_heads - 1) // CONFIG.block_heads
    return tl.cast(number // BLOCKS, tl.int64), number % BLOCKS * CONFIG.block_heads


@triton.jit
def to_shift(lse: tl.tensor) -> tl.tensor:
    """What to subtract from a natural logit to get its weight's logarithm. A row without keys gets weights of 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse)


@triton.jit
def load_rows_data(
    lse: tl.tensor, deltas: tl.tensor, query: tl.tensor, heads: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For the backward pass: each head's `to_shift` and delta."""
    rows, exists = query * CONFIG.heads + heads, heads < CONFIG.heads
    return to_shift(tl.load(lse + rows, exists, float("-inf"))), tl.load(deltas + rows, exists, 0.0)
