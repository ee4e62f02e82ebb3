"""Where a program's tiles lie, and how they are loaded and stored. `partition.py` explains the axes."""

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


class Tile(NamedTuple):
    """A program's place. Only the step of its walk and the first column of a block are left to choose."""

    outer: tl.tuple
    """The index along each outer axis."""
    rows: tl.tensor
    live: tl.tensor
    """Which rows lie before the end."""
    columns: tl.tensor
    width: tl.tensor


def packed(value: int) -> int:
    """Triton compiles anew whenever an integer in a tuple becomes 1 or a multiple of 16, so all are made multiples."""
    return value << 4


@triton.jit
def _unpacked(value: tl.tensor) -> tl.tensor:
    return value >> 4


@triton.jit
def locate(
    extents: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[Tile, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile, the number of its walk, and that walk's first and end steps."""
    tl.static_assert(BLOCK_ROWS * BLOCK_COLUMNS % VECTOR == 0, "a tile must hold whole vectors")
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
    # Rows past the end read the last row and store nothing. A mask on every load would cost more.
    live = (rows < row_count) | (BLOCK_ROWS == 1)
    tile = Tile(outer, tl.minimum(rows, row_count - 1), live, tl.arange(0, BLOCK_COLUMNS)[None, :], width)
    return tile, walk, walk * steps, tl.minimum((walk + 1) * steps, walk_size)


@triton.jit
def _pointers(operand: tl.tuple, tile: Tile, step: tl.tensor, start: tl.tensor) -> tl.tensor:
    """A block from column `start` on."""
    outer, rows, columns = tile.outer, tile.rows, tile.columns
    offset = tl.zeros((1, 1), tl.int64)
    for axis in tl.static_range(len(outer)):
        offset += outer[axis] * _unpacked(operand.outer_strides[axis])
    if not operand.one_row:
        offset += rows * _unpacked(operand.row_stride)
    offset += tl.cast(step, tl.int64) * _unpacked(operand.step_stride)
    if not operand.dense_rows:
        stride = _unpacked(operand.column_stride)
        pointers = operand.pointer + offset * operand.unit + (columns + start).to(tl.int64) * stride
    elif isinstance(start, tl.tensor) and operand.unit == 1:
        # Given pointer arithmetic, LLVM would keep a pointer for each element throughout the loop over `start`.
        itemsize: tl.constexpr = (operand.pointer.dtype.element_ty.primitive_bitwidth + 7) // 8
        address = operand.pointer.to(tl.int64) + (offset + start) * itemsize
        pointers = address.to(operand.pointer.dtype) + columns
    else:
        pointers = operand.pointer + offset * operand.unit + columns + start
    return pointers


@triton.jit
def load(operand: tl.tuple, tile: Tile, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """Only a `RAGGED` block may pass the row's end, beyond which it holds 0."""
    if RAGGED:
        values = tl.load(_pointers(operand, tile, step, start), tile.columns + start < tile.width, other=0)
    else:
        values = tl.load(_pointers(operand, tile, step, start))
    return values


@triton.jit
def by_thread(block: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A block of one row as `[vectors, THREADS, VECTOR]`, which is how the threads hold it."""
    tl.static_assert(block.shape[0] == 1, "a streamed block must have one row")
    tl.static_assert(block.shape[1] % (THREADS * VECTOR) == 0, "each thread must hold whole vectors of a block")
    return tl.reshape(block, (block.shape[1] // (THREADS * VECTOR), THREADS, VECTOR))


@triton.jit
def finish_issuing_loads(index: tl.tensor, FENCE: tl.constexpr) -> None:
    """Without this, ptxas delays each load until earlier values are used, and too few bytes are in flight."""
    if FENCE:
        # ptxas may lift arithmetic above a barrier, but not above a loop. This one never runs: no index is negative.
        while index < 0:
            tl.debug_barrier()
            index *= 2
    else:
        tl.debug_barrier()


@triton.jit
def prefetch(operand: tl.tuple, tile: Tile, step: tl.tensor, start: tl.tensor, PROBES: tl.constexpr) -> None:
    """Ask L2 for up to PROBES places 32 bytes apart in each row, from column `start` on. No register waits."""
    if operand.dense_rows:
        spacing: tl.constexpr = 256 // operand.pointer.dtype.element_ty.primitive_bitwidth
        probes = tl.minimum(start + tl.arange(0, PROBES)[None, :] * spacing, tile.width - 1)
        pointers = _pointers(operand, Tile(tile.outer, tile.rows, tile.live, probes, tile.width), step, 0)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def store(
    operand: tl.tuple, values: tl.tensor, tile: Tile, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> None:
    live = tile.live
    if RAGGED:
        live = live & (tile.columns + start < tile.width)
    tl.store(_pointers(operand, tile, step, start), values, live)


@triton.jit
def store_row_sum(
    operand: tl.tuple, values: tl.tensor, tile: Tile, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> None:
    """Store the sum of a block's rows, in a tensor that has one row for each tile."""
    row_block = tl.min(tile.rows, 0, keep_dims=True) // values.shape[0]
    total = tl.sum(tl.where(tile.live, values, 0.0), 0, keep_dims=True)
    one_row = Tile(tile.outer, row_block, tl.full((1, 1), True, tl.int1), tile.columns, tile.width)
    store(operand, total, one_row, step, start, RAGGED)


@triton.jit
def load_mask(mask: tl.tuple | None, tile: Tile, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """Zero where a position is hidden or outside the row. Comparing it would wait for the load, so callers do that."""
    if mask is not None:
        values = load(mask, tile, step, start, RAGGED)
    elif RAGGED:
        values = tile.columns + start < tile.width
    else:
        values = tl.full(tile.columns.shape, True, tl.int1)
    return values
