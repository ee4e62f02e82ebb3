"""Divides a call among programs, from shapes and strides alone.

Neighbouring axes that every tensor steps through evenly count as one. One such axis supplies the rows of a tile. A
program walks along another, over which a bias is shared, and the rest are the outer axes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from .._common.device import DeviceInfo
from .._common.sizes import ceil_div, next_power_of_two
from .tuning import LONGEST_HELD_ROW, Tiles

Strides: TypeAlias = tuple[int, ...]

_VECTOR_BYTES = 16
_NARROWEST_BLOCK = 2
_MOST_WARPS = 16
# Each number of chunks is compiled apart.
_MOST_CHUNKS = 8
# A thread keeps an address for each of its rows in each tensor, so more rows than this exhaust the registers.
_MOST_THREAD_ROWS = 8
# Memory moves in sectors of 32 bytes, which a half-precision row of this width fills.
_SECTOR_WIDTH = 16
# The float32 sums of fewer rows would cost as much to write and read as the rows cost to read again.
_FEWEST_SUMMED_ROWS = 8
_MOST_SUMMING_WARPS = 8
# Walks are shortened until there are this many warps for each multiprocessor.
_BUSY_WARPS = 16
# Padding to this many outer axes lets all common ranks share one compiled kernel.
_FEWEST_OUTER_AXES = 2


class Axis(NamedTuple):
    size: int
    members: tuple[int, ...]
    """The axes of the input that were merged into this one."""

    def stride(self, strides: Strides) -> int:
        return strides[self.members[-1]] if self.members else 0

    def shares(self, strides: Strides) -> bool:
        """Whether a tensor repeats along this axis."""
        return self.size > 1 and self.stride(strides) == 0


class TileShape(NamedTuple):
    rows: int
    chunks: int
    block: int
    """A row is held as `chunks` blocks of this many columns."""
    vector: int
    warps: int
    spans_threads: bool
    """Whether one row of a block is enough to give every thread a vector."""


class Partition(NamedTuple):
    outer: tuple[Axis, ...]
    walk: Axis
    rows: Axis
    width: int
    tile: TileShape
    steps: int
    """The length of one program's walk."""
    prefetch: bool
    fence: bool

    @property
    def streamed(self) -> bool:
        return self.width > LONGEST_HELD_ROW

    @property
    def walks(self) -> int:
        """How many programs share the walked axis."""
        return ceil_div(self.walk.size, self.steps)

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.rows.size, self.tile.rows)

    @property
    def programs(self) -> int:
        return math.prod(axis.size for axis in self.outer) * self.walks * self.row_blocks

    def sums_walk_for(self, bias: Strides) -> bool:
        return self.walk.shares(bias)

    def sums_rows_for(self, bias: Strides) -> bool:
        tall = min(self.tile.rows, self.rows.size) >= _FEWEST_SUMMED_ROWS
        return tall and self.rows.shares(bias) and not self.walk.shares(bias)


_NO_AXIS = Axis(1, ())


def broadcast_strides(tensor: Tensor) -> Strides:
    """A tensor's strides, with 0 on its axes of size 1."""
    return tuple([0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])


def alignment(width: int, itemsize: int, *tensors: Strides) -> int:
    """The longest vector, in elements, of which every row of these tensors holds a whole and aligned number."""
    vector = math.gcd(width, _VECTOR_BYTES // itemsize)
    for strides in tensors:
        vector = math.gcd(vector, *strides[:-1]) if strides[-1] == 1 else 1
    return vector


def make_partition(
    shape: tuple[int, ...],
    tensors: Sequence[Strides],
    biases: Sequence[Strides],
    vector: int,
    tiles: Tiles,
    device: DeviceInfo,
    backward: bool,
) -> Partition:
    """For the backward pass, `biases` are those that need a gradient."""
    partition = _partition_with(shape, tensors, biases, vector, tiles, device)
    unwalked = [strides for strides in biases if not partition.sums_walk_for(strides)]
    if backward and partition.tile.rows < _FEWEST_SUMMED_ROWS and unwalked:
        # More warps make a taller tile, whose rows are worth summing.
        warps = partition.tile.warps * _FEWEST_SUMMED_ROWS // partition.tile.rows
        taller = _partition_with(shape, tensors, biases, vector, tiles._replace(warps=warps), device)
        if warps <= _MOST_SUMMING_WARPS and any(map(taller.sums_rows_for, unwalked)):
            return taller
    return partition


def _partition_with(
    shape: tuple[int, ...],
    tensors: Sequence[Strides],
    biases: Sequence[Strides],
    vector: int,
    tiles: Tiles,
    device: DeviceInfo,
) -> Partition:
    width = shape[-1]
    tile = _tile_shape(width, vector, tiles, warp_size=64 if device.vendor == "amd" else 32)
    axes = _merged_axes(shape, [*tensors, *biases])
    # The innermost axis that fills a tile keeps a tile's rows close together in memory. Scattered rows that are
    # shorter than a sector waste most of each transfer, which is worse than a tile that is partly empty.
    enough = tile.rows if width >= _SECTOR_WIDTH else max(1, tile.rows // 4)
    rows = max(reversed(axes), key=lambda axis: min(axis.size, enough), default=_NO_AXIS)
    axes = [axis for axis in axes if axis is not rows]
    walk = _NO_AXIS if width > LONGEST_HELD_ROW else _shared_axis(axes, biases)
    outer = [axis for axis in reversed(axes) if axis is not walk]
    outer += [_NO_AXIS] * (_FEWEST_OUTER_AXES - len(outer))

    prefetch = tiles.loads == "prefetched" and device.vendor == "nvidia"
    partition = Partition(
        tuple(outer), walk, rows, width, tile, steps=1, prefetch=prefetch, fence=tiles.loads != "plain"
    )
    busy_steps = partition.programs * tile.warps // (_BUSY_WARPS * device.multiprocessors)
    steps = max(1, min(tiles.most_steps, busy_steps))
    walks = ceil_div(walk.size, steps)
    return partition._replace(steps=ceil_div(walk.size, walks))


def _merged_axes(shape: tuple[int, ...], tensors: Sequence[Strides]) -> list[Axis]:
    axes: list[Axis] = []
    for index, size in enumerate(shape[:-1]):
        if size == 1:
            continue
        if axes and all(axes[-1].stride(strides) == size * strides[index] for strides in tensors):
            axes[-1] = Axis(axes[-1].size * size, (*axes[-1].members, index))
        else:
            axes.append(Axis(size, (index,)))
    return axes


def _shared_axis(axes: list[Axis], biases: Sequence[Strides]) -> Axis:
    """The longest axis over which some bias repeats."""
    shared = [axis for axis in axes if any(map(axis.shares, biases))]
    return max(shared, key=lambda axis: axis.size, default=_NO_AXIS)


def _tile_shape(width: int, vector: int, tiles: Tiles, warp_size: int) -> TileShape:
    if width > LONGEST_HELD_ROW:
        block = tiles.thread_elements * tiles.warps * 32
        return TileShape(rows=1, chunks=1, block=block, vector=vector, warps=tiles.warps, spans_threads=True)
    chunks, block = _split_row(width, tiles.narrowest_chunk)
    needed_warps = next_power_of_two(ceil_div(chunks * block, tiles.thread_elements * warp_size))
    warps = max(tiles.warps, min(needed_warps, _MOST_WARPS))
    threads = warps * warp_size
    fitting_rows = max(1, tiles.thread_elements * threads // (chunks * block))
    fitting_rows = min(fitting_rows, _MOST_THREAD_ROWS * max(1, threads * vector // block))
    # With fewer elements than threads, two warps would hold the same element and race when writing in place.
    rows = max(1 << (fitting_rows.bit_length() - 1), threads // block)
    vector = min(vector, rows * block // threads)
    return TileShape(rows, chunks, block, vector, warps, block >= threads * vector)


def _split_row(width: int, narrowest_chunk: int) -> tuple[int, int]:
    """Only the last chunk can be partly empty, so more chunks leave fewer lanes idle and fewer loads masked."""
    whole = max(next_power_of_two(width), _NARROWEST_BLOCK)
    block = min(whole, max(whole // _MOST_CHUNKS, narrowest_chunk))
    return ceil_div(width, block), block
