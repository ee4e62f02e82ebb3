"""Where a program's tiles lie, and how they are loaded and stored. `_plan.py` explains the axes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Operand(NamedTuple):
    """A tensor, broadcast to the input's shape. The strides are `packed`."""

    pointer: Any
    outer_strides: tuple[int, ...]
    step_stride: int
    row_stride: int
    column_stride: int
    held: tl.constexpr
    """Whether it is a bias that stays the same along the walk."""
    one_row: tl.constexpr
    """Whether one row serves the whole tile."""
    dense_rows: tl.constexpr
    """Whether the column stride is 1."""
    unit: tl.constexpr
    """All but the column stride count in this many elements, which is how the compiler learns of the alignment."""


class Extents(NamedTuple):
    """The sizes of the axes, `packed`."""

    outer: tuple[int, ...]
    walk: int
    steps: int
    rows: int
    vectors: int


def packed(value: int) -> int:
    """Triton compiles anew whenever an integer in a tuple becomes 1 or a multiple of 16, so all are made multiples."""
    return value << 4


@triton.jit
def _unpacked(value: tl.tensor) -> tl.tensor:
    return value >> 4


@triton.jit
def locate(
    extents: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile, the width of a row, the number of its walk, and that walk's first and end steps."""
    row_count, walk_size, steps = _unpacked(extents.rows), _unpacked(extents.walk), _unpacked(extents.steps)
    row_blocks, walks = tl.cdiv(row_count, BLOCK_ROWS), tl.cdiv(walk_size, steps)
    rows = (tl.program_id(0) % row_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    rest = tl.program_id(0) // row_blocks
    walk = rest % walks
    rest //= walks
    outer: tl.tuple = ()
    for axis in tl.static_range(len(extents.outer)):
        outer += ((rest % _unpacked(extents.outer[axis])).to(tl.int64),)
        rest //= _unpacked(extents.outer[axis])
    width = _unpacked(extents.vectors) * VECTOR
    tile = (outer, rows, rows < row_count, tl.arange(0, BLOCK_COLUMNS)[None, :], width)
    return tile, width, walk, walk * steps, tl.minimum((walk + 1) * steps, walk_size)


@triton.jit
def _pointers(
    operand: tl.tuple, tile: tl.tuple, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block from column `start` on, and which of its elements exist. Only a `RAGGED` one may pass the row's end."""
    outer, rows, live, columns, width = tile
    offset = tl.zeros((1, 1), tl.int64)
    for axis in tl.static_range(len(outer)):
        offset += outer[axis] * _unpacked(operand.outer_strides[axis])
    if operand.one_row:
        live = tl.full((1, 1), True, tl.int1)
    else:
        offset += rows * _unpacked(operand.row_stride)
    offset += tl.cast(step, tl.int64) * _unpacked(operand.step_stride)
    pointers = operand.pointer + offset * operand.unit
    if operand.dense_rows:
        pointers = pointers + columns + start
    else:
        pointers = pointers + (columns + start).to(tl.int64) * _unpacked(operand.column_stride)
    if RAGGED:
        live = live & (columns + start < width)
    return pointers, live


@triton.jit
def load(operand: tl.tuple, tile: tl.tuple, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    pointers, live = _pointers(operand, tile, step, start, RAGGED)
    return tl.load(pointers, live, other=0)


@triton.jit
def finish_issuing_loads() -> None:
    """Without this, ptxas delays each row's load until the row before is done, and too few bytes are in flight."""
    tl.debug_barrier()


@triton.jit
def store(
    operand: tl.tuple, values: tl.tensor, tile: tl.tuple, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> None:
    pointers, live = _pointers(operand, tile, step, start, RAGGED)
    tl.store(pointers, values, live)


@triton.jit
def visibility(
    mask: tl.tuple | None, tile: tl.tuple, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    """Which positions of a block lie inside the row and are not hidden."""
    _, _, _, columns, width = tile
    if mask is not None:
        visible = load(mask, tile, step, start, RAGGED) != 0
    elif RAGGED:
        visible = columns + start < width
    else:
        visible = tl.full(columns.shape, True, tl.int1)
    return visible
