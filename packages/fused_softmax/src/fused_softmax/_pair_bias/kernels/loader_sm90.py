"""The warpgroup that fills the ring of `stages_sm90.py`.

It shares its scheduler with four busy warps, so it leaves what it can to the TMA unit. Its threads copy only vectors,
and tiles in which hidden keys must arrive as zeros.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..._common.copies import async_gather, async_load
from ..._common.rings import buffer, publish_copies, stage, wait_free
from .stages_sm90 import TILE, Stages, Work, bias_buffer, count_steps, load_stops, place_of_row, vector_buffer
from .tiles import HIDDEN, Place, View, padded, token_addresses


class Side(NamedTuple):
    """What a kernel reads of the queries, or of the keys."""

    descriptors: gl.tuple
    vectors: gl.tuple
    """Each is a pointer, and how many padded vectors lie there for each head of queries or each row of keys."""
    zeroed: gl.tuple
    """Views of streamed keys or values, whose tiles follow those of the descriptors."""


class Pair(NamedTuple):
    """Where two tiles begin."""

    places: gl.tuple
    firsts: gl.tuple


@gluon.constexpr_function
def _copy_layout(columns: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [32 * 8 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _tile_tokens(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, _copy_layout(CONFIG.width)))


@gluon.jit
def _full(stages: Stages, count: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.ring.full.index(stage(stages.ring, count))


@gluon.jit
def begin_item(stages: Stages, count: gl.tensor, TMA_BYTES: gl.constexpr) -> None:
    wait_free(stages.ring, count)
    mbarrier.expect(_full(stages, count), TMA_BYTES)


@gluon.jit
def copy_tiles(
    stages: Stages, count: gl.tensor, SLOT: gl.constexpr, descriptor: tma.tensor_descriptor, pair: Pair
) -> None:
    for index in gl.static_range(2):
        place, target = pair.places[index], buffer(stages.ring, count, 2 * SLOT + index)
        corner = [place.batch, place.row, place.head, pair.firsts[index], 0]
        async_load(descriptor, corner, _full(stages, count), target)


@gluon.jit
def copy_bias(stages: Stages, count: gl.tensor, bias: tma.tensor_descriptor, work: Work, first: gl.tensor) -> None:
    corner = [work.batch, work.head, work.first, first]
    async_load(bias, corner, _full(stages, count), bias_buffer(stages, count))


@gluon.jit
def _vector_start(vector: gl.tuple, place: Place, tokens: gl.tensor, OF_KEYS: gl.constexpr) -> gl.tensor:
    return vector[0] + (place.batch_row if OF_KEYS else place.number) * (vector[1] * padded(tokens))


@gluon.jit
def copy_vectors(
    stages: Stages,
    count: gl.tensor,
    SLOT: gl.constexpr,
    vector: gl.tuple,
    pair: Pair,
    tokens: gl.tensor,
    OF_KEYS: gl.constexpr,
) -> None:
    lanes = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    lower = _vector_start(vector, pair.places[0], tokens, OF_KEYS) + pair.firsts[0]
    upper = _vector_start(vector, pair.places[1], tokens, OF_KEYS) + pair.firsts[1]
    pointers = gl.where(lanes < TILE, lower + lanes, upper + (lanes - TILE))
    async_gather(vector_buffer(stages, count, SLOT), pointers)


@gluon.jit
def _copy_real_keys(
    stages: Stages, count: gl.tensor, SLOT: gl.constexpr, view: View, pair: Pair, real: gl.tuple, CONFIG: gl.constexpr
) -> None:
    tokens = _tile_tokens(CONFIG)
    features = gl.arange(0, CONFIG.width, gl.SliceLayout(0, _copy_layout(CONFIG.width)))
    for index in gl.static_range(2):
        place, first = pair.places[index], pair.firsts[index]
        pointers, mask = token_addresses(view, place, first, tokens, features, real[index], CONFIG)
        async_gather(buffer(stages.ring, count, 2 * SLOT + index), pointers, mask)


@gluon.jit
def _load_masks(keys: Side, places: gl.tuple, work: Work, first: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The keys' first vector, for both rows."""
    masks: gl.tuple = ()
    for row in gl.static_range(2):
        start = _vector_start(keys.vectors[0], places[row], work.streamed_tokens, True)
        masks += (gl.load(start + first + _tile_tokens(CONFIG)),)
    return masks


@gluon.jit
def load_jobs(stages: Stages, work: Work, sources: gl.tuple, KEYS_RESIDENT: gl.constexpr, CONFIG: gl.constexpr) -> None:
    resident, streamed, bias = sources
    PAIR_BYTES: gl.constexpr = 2 * resident.descriptors[0].block_type.nbytes
    count = gl.to_tensor(0)
    for upper in range(work.first_row, work.rows, work.row_step):
        stops = load_stops(work, upper)
        steps = count_steps(work, work.first, gl.maximum(stops[0], stops[1]), KEYS_RESIDENT)
        places = place_of_row(work, upper), place_of_row(work, upper + 1)
        if not KEYS_RESIDENT:  # A step ahead, since the copies wait for them.
            masks = _load_masks(streamed, places, work, 0, CONFIG)
        for tensor in gl.static_range(len(resident.descriptors)):
            begin_item(stages, count, 2 * PAIR_BYTES)
            for half in gl.static_range(2):
                pair = Pair(places, (work.first + half * TILE, work.first + half * TILE))
                copy_tiles(stages, count, half, resident.descriptors[tensor], pair)
                if tensor < len(resident.vectors):
                    vector = resident.vectors[tensor]
                    copy_vectors(stages, count, half, vector, pair, work.resident_tokens, KEYS_RESIDENT)
            publish_copies(stages.ring, count)
            count += 1

        for step in range(steps):
            if not KEYS_RESIDENT:
                real = (masks[0] != HIDDEN, masks[1] != HIDDEN)
                masks = _load_masks(streamed, places, work, gl.minimum(step + 1, steps - 1) * TILE, CONFIG)
            tokens = Pair(places, (step * TILE, step * TILE))
            begin_item(stages, count, bias.block_type.nbytes + len(streamed.descriptors) * PAIR_BYTES)
            copy_bias(stages, count, bias, work, step * TILE)
            for slot in gl.static_range(2):
                if slot < len(streamed.descriptors):
                    copy_tiles(stages, count, slot, streamed.descriptors[slot], tokens)
                else:
                    view = streamed.zeroed[slot - len(streamed.descriptors)]
                    _copy_real_keys(stages, count, slot, view, tokens, real, CONFIG)
            for slot in gl.static_range(len(streamed.vectors)):
                vector = streamed.vectors[slot]
                copy_vectors(stages, count, slot, vector, tokens, work.streamed_tokens, not KEYS_RESIDENT)
            publish_copies(stages.ring, count)
            count += 1
