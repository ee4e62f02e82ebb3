"""The warpgroup that fills the ring of `stages_sm90.py`. Its copies, unlike TMA's, turn hidden keys into zeros."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..._common.rings import buffer, publish_copies, wait_free
from .stages_sm90 import (
    GROUPS,
    TILE,
    Stages,
    Work,
    bias_buffer,
    count_steps,
    load_stops,
    make_stages,
    place_of_row,
    vector_buffer,
)
from .tiles import HIDDEN, Place, View, padded, token_addresses


class Side(NamedTuple):
    """What a kernel reads of the queries, or of the keys."""

    views: gl.tuple
    vectors: gl.tuple
    """Each is a pointer, and how many padded vectors lie there for each head of queries or each row of keys."""


@gluon.constexpr_function
def _copy_layout(columns: int, bits: int) -> gl.BlockedLayout:
    across = columns * bits // 128
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _tile_tokens(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, _copy_layout(CONFIG.width, 16)))


@gluon.jit
def _copy_tile(
    target: gl.shared_memory_descriptor,
    view: View,
    place: Place,
    first: gl.tensor,
    live: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    features = gl.arange(0, CONFIG.width, gl.SliceLayout(0, _copy_layout(CONFIG.width, 16)))
    pointers, mask = token_addresses(view, place, first, _tile_tokens(CONFIG), features, live, CONFIG)
    async_copy.async_copy_global_to_shared(target, pointers, mask)


@gluon.jit
def _vector_start(vector: gl.tuple, place: Place, tokens: gl.tensor, OF_KEYS: gl.constexpr) -> gl.tensor:
    return vector[0] + (place.batch_row if OF_KEYS else place.number) * (vector[1] * padded(tokens))


@gluon.jit
def _copy_vector(target: gl.shared_memory_descriptor, start: gl.tensor) -> None:
    async_copy.async_copy_global_to_shared(target, start + gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0])))


@gluon.jit
def _copy_bias(target: gl.shared_memory_descriptor, start: gl.tensor, length: gl.tensor) -> None:
    LAYOUT: gl.constexpr = _copy_layout(TILE, target.dtype.primitive_bitwidth)
    rows, columns = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)), gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))
    async_copy.async_copy_global_to_shared(target, start + (rows[:, None] * length + columns[None, :]))


@gluon.jit
def _load_masks(keys: Side, places: gl.tuple, work: Work, first: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The keys' first vector, for both rows."""
    masks: gl.tuple = ()
    for row in gl.static_range(2):
        start = _vector_start(keys.vectors[0], places[row], work.streamed_tokens, True)
        masks += (gl.load(start + first + _tile_tokens(CONFIG)),)
    return masks


@gluon.jit
def _load_jobs(
    stages: Stages,
    work: Work,
    resident: Side,
    streamed: Side,
    bias: gl.tensor,
    KEYS_RESIDENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    ring, tokens, length, count = stages.ring, _tile_tokens(CONFIG), padded(work.streamed_tokens), gl.to_tensor(0)
    matrix = work.batch.to(gl.int64) * work.heads + work.head
    bias_rows = bias + (matrix * padded(work.resident_tokens) + work.first) * length
    for upper in range(work.first_row, work.rows, work.row_step):
        stops = load_stops(work, upper)
        steps = count_steps(work, work.first, gl.maximum(stops[0], stops[1]), KEYS_RESIDENT)
        places = place_of_row(work, upper), place_of_row(work, upper + 1)
        if not KEYS_RESIDENT:  # A step ahead, since the copies wait for them.
            masks = _load_masks(streamed, places, work, 0, CONFIG)
        for tensor in gl.static_range(len(resident.views)):
            wait_free(ring, count)
            for group in gl.static_range(GROUPS):
                place, first = places[group % 2], work.first + group // 2 * TILE
                live = tokens < work.resident_tokens - first
                _copy_tile(buffer(ring, count, group), resident.views[tensor], place, first, live, CONFIG)
                if tensor < len(resident.vectors):
                    start = _vector_start(resident.vectors[tensor], place, work.resident_tokens, KEYS_RESIDENT)
                    _copy_vector(vector_buffer(stages, count, group), start + first)
            publish_copies(ring, count)
            count += 1

        for step in range(steps):
            if KEYS_RESIDENT:
                lives = (tokens < work.streamed_tokens - step * TILE, tokens < work.streamed_tokens - step * TILE)
            else:
                lives = (masks[0] != HIDDEN, masks[1] != HIDDEN)
                masks = _load_masks(streamed, places, work, gl.minimum(step + 1, steps - 1) * TILE, CONFIG)
            wait_free(ring, count)
            for half in gl.static_range(2):
                _copy_bias(bias_buffer(stages, count, half), bias_rows + (half * length + step) * TILE, length)
            for row in gl.static_range(2):
                for index in gl.static_range(len(streamed.vectors)):
                    start = _vector_start(streamed.vectors[index], places[row], work.streamed_tokens, not KEYS_RESIDENT)
                    _copy_vector(vector_buffer(stages, count, 2 * index + row), start + step * TILE)
                for index in gl.static_range(2):
                    target = buffer(ring, count, 2 * index + row)
                    _copy_tile(target, streamed.views[index], places[row], step * TILE, lives[row], CONFIG)
            publish_copies(ring, count)
            count += 1


@gluon.jit
def _call(
    math: gl.constexpr, stages: Stages, work: Work, operands: gl.tuple, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """A partition cannot be a function that came as an argument."""
    math(stages, work, operands, GROUP, CONFIG)


@gluon.jit
def run_partitions(
    math: gl.constexpr,
    operands: gl.tuple,
    work: Work,
    resident: Side,
    streamed: Side,
    bias: gl.tensor,
    KEYS_RESIDENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`math(stages, work, operands, GROUP, CONFIG)` in four warpgroups, beside the loader."""
    stages = make_stages(resident.views[0], bias, CONFIG)
    gl.warp_specialize(
        [
            (_load_jobs, (stages, work, resident, streamed, bias, KEYS_RESIDENT, CONFIG)),
            (_call, (math, stages, work, operands, 0, CONFIG)),
            (_call, (math, stages, work, operands, 1, CONFIG)),
            (_call, (math, stages, work, operands, 2, CONFIG)),
            (_call, (math, stages, work, operands, 3, CONFIG)),
        ],
        [4, 4, 4, 4],
        [CONFIG.registers, CONFIG.registers, CONFIG.registers, CONFIG.registers],
    )
