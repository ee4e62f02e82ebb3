"""Divides a call among programs, from shapes and strides alone.

Neighbouring axes that every tensor steps through evenly count as one. One such axis supplies the rows of a tile. A
program walks along another, over which a bias is shared, and the rest are the outer axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._common.device import DeviceInfo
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


class Plan(NamedTuple):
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
        return -(-self.walk.size // self.steps)

    @property
    def row_blocks(self) -> int:
        return -(-self.rows.size // self.tile.rows)

    @property
    def programs(self) -> int:
        return math.prod(axis.size for axis in self.outer) * self.walks * self.row_blocks

    def sums_walk_for(self, bias: Strides) -> bool:
        return self.walk.shares(bias)

    def sums_rows_for(self, bias: Strides) -> bool:
        tall = min(self.tile.rows, self.rows.size) >= _FEWEST_SUMMED_ROWS
        return tall and self.rows.shares(bias) and not self.walk.shares(bias)


_NO_AXIS = Axis(1, ())


def broadcast_strides(shape: Sequence[int], strides: Sequence[int] | None = None) -> Strides:
    """A tensor's strides, contiguous ones by default, with 0 on its axes of size 1."""
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)])


def alignment(width: int, itemsize: int, *tensors: Strides) -> int:
    """The longest vector, in elements, of which every row of these tensors holds a whole and aligned number."""
    vector = math.gcd(width, _VECTOR_BYTES // itemsize)
    for strides in tensors:
        vector = math.gcd(vector, *strides[:-1]) if strides[-1] == 1 else 1
    return vector


@functools.lru_cache(maxsize=1024)
def make_plan(
    shape: tuple[int, ...],
    tensors: tuple[Strides, ...],
    biases: tuple[Strides, ...],
    vector: int,
    tiles: Tiles,
    device: DeviceInfo,
    backward: bool,
) -> Plan:
    """For the backward pass, `biases` are those that need a gradient."""
    plan = _plan_with(shape, tensors, biases, vector, tiles, device)
    unwalked = [strides for strides in biases if not plan.sums_walk_for(strides)]
    if backward and plan.tile.rows < _FEWEST_SUMMED_ROWS and unwalked:
        # More warps make a taller tile, whose rows are worth summing.
        warps = plan.tile.warps * _FEWEST_SUMMED_ROWS // plan.tile.rows
        taller = _plan_with(shape, tensors, biases, vector, tiles._replace(warps=warps), device)
        if warps <= _MOST_SUMMING_WARPS and any(map(taller.sums_rows_for, unwalked)):
            return taller
    return plan


def _plan_with(
    shape: tuple[int, ...],
    tensors: tuple[Strides, ...],
    biases: tuple[Strides, ...],
    vector: int,
    tiles: Tiles,
    device: DeviceInfo,
) -> Plan:
    width = shape[-1]
    tile = _tile_shape(width, vector, tiles, warp_size=64 if device.vendor == "amd" else 32)
    axes = _merged_axes(shape, tensors + biases)
    # The innermost axis that fills a tile keeps a tile's rows close together in memory. Scattered rows that are
    # shorter than a sector waste most of each transfer, which is worse than a tile that is partly empty.
    enough = tile.rows if width >= _SECTOR_WIDTH else max(1, tile.rows // 4)
    rows = max(reversed(axes), key=lambda axis: min(axis.size, enough), default=_NO_AXIS)
    axes = [axis for axis in axes if axis is not rows]
    walk = _NO_AXIS if width > LONGEST_HELD_ROW else _shared_axis(axes, biases)
    outer = [axis for axis in reversed(axes) if axis is not walk]
    outer += [_NO_AXIS] * (_FEWEST_OUTER_AXES - len(outer))

    prefetch = tiles.loads == "prefetched" and device.vendor == "nvidia"
    plan = Plan(tuple(outer), walk, rows, width, tile, 1, prefetch, fence=tiles.loads != "plain")
    steps = max(1, min(tiles.most_steps, plan.programs * tile.warps // (_BUSY_WARPS * device.multiprocessors)))
    walks = -(-walk.size // steps)
    return plan._replace(steps=-(-walk.size // walks))


def _merged_axes(shape: tuple[int, ...], tensors: tuple[Strides, ...]) -> list[Axis]:
    axes: list[Axis] = []
    for index, size in enumerate(shape[:-1]):
        if size == 1:
            continue
        if axes and all(axes[-1].stride(strides) == size * strides[index] for strides in tensors):
            axes[-1] = Axis(axes[-1].size * size, (*axes[-1].members, index))
        else:
            axes.append(Axis(size, (index,)))
    return axes


def _shared_axis(axes: list[Axis], biases: tuple[Strides, ...]) -> Axis:
    """The longest axis over which some bias repeats."""
    shared = [axis for axis in axes if any(map(axis.shares, biases))]
    return max(shared, key=lambda axis: axis.size, default=_NO_AXIS)


def _tile_shape(width: int, vector: int, tiles: Tiles, warp_size: int) -> TileShape:
    if width > LONGEST_HELD_ROW:
        return TileShape(1, 1, tiles.thread_elements * tiles.warps * 32, vector, tiles.warps, True)
    chunks, block = _split_row(width, tiles.narrowest_chunk)
    needed_warps = _power_of_two(-(-chunks * block // (tiles.thread_elements * warp_size)))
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
    whole = max(_power_of_two(width), _NARROWEST_BLOCK)
    block = min(whole, max(whole // _MOST_CHUNKS, narrowest_chunk))
    return -(-width // block), block


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
