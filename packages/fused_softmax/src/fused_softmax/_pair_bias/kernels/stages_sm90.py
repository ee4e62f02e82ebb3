"""How the Hopper kernels' work is cut up, and how a math warpgroup takes its tiles from shared memory.

With narrow heads, reading from L2 is what takes the time. So a *job* is 128 *resident* tokens of one head in two rows:
both rows share each tile of the bias, and both halves of the tokens share each *streamed* tile of the other side. Four
math warpgroups take a half and a row each. A program keeps its head and tokens, and walks one split of the rows.

A job's items in the ring are first one for each resident tensor, with a tile for each GROUP, and then one for each 64
streamed tokens. An item's *slot* has two tiles, one for each row. A *vector* has a float32 for each token of a slot.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.layouts import result_layout
from ..._common.rings import UNSWIZZLED, Ring, buffer, make_ring, release, stage, wait_full
from .tiles import Place, View, place_of, token_addresses

TILE = gl.constexpr(64)
GROUPS = gl.constexpr(4)
_VECTORS = gl.constexpr(3)
_WRITERS = gl.constexpr(128 + 1)  # The loader's threads, and its announcement of the TMA unit's bytes.


class Stages(NamedTuple):
    ring: Ring
    vectors: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor


class Work(NamedTuple):
    """One program's."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor
    first_row: gl.tensor
    row_step: gl.tensor
    stops: gl.tensor
    rows: gl.tensor
    heads: gl.tensor
    resident_tokens: gl.tensor
    streamed_tokens: gl.tensor


class Share(NamedTuple):
    """One warpgroup's part of a job."""

    place: Place
    first: gl.tensor
    exists: gl.tensor
    """Whether its row is its own."""
    stop: gl.tensor
    steps: gl.tensor
    job_steps: gl.tensor


@gluon.constexpr_function
def _tile_layout(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(columns * bits // 8, 128), element_bitwidth=bits)


@gluon.jit
def _allocate_tiles(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    ROWS: gl.constexpr = descriptor.block_type.shape[-2]
    COLUMNS: gl.constexpr = descriptor.block_type.shape[-1]
    LAYOUT: gl.constexpr = _tile_layout(COLUMNS, descriptor.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def make_stages(
    tokens: tma.tensor_descriptor, bias: tma.tensor_descriptor, BIAS_STAGES: gl.constexpr, CONFIG: gl.constexpr
) -> Stages:
    return Stages(
        make_ring(_allocate_tiles(tokens, CONFIG.stages * GROUPS), _WRITERS, GROUPS, GROUPS),
        gl.allocate_shared_memory(gl.float32, [CONFIG.stages * _VECTORS, 2 * TILE], UNSWIZZLED),
        _allocate_tiles(bias, BIAS_STAGES),
    )


@gluon.jit
def _call(
    function: gl.constexpr, stages: Stages, work: Work, arguments: gl.tuple, ROLE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """A partition cannot be a function that came as an argument."""
    function(stages, work, arguments, ROLE, CONFIG)


@gluon.jit
def run_partitions(
    load: gl.constexpr,
    sources: gl.tuple,
    math: gl.constexpr,
    operands: gl.tuple,
    stages: Stages,
    work: Work,
    KEYS_RESIDENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`load(stages, work, sources, KEYS_RESIDENT, CONFIG)` beside four of `math(..., operands, GROUP, CONFIG)`."""
    gl.warp_specialize(
        [
            (_call, (load, stages, work, sources, KEYS_RESIDENT, CONFIG)),
            (_call, (math, stages, work, operands, 0, CONFIG)),
            (_call, (math, stages, work, operands, 1, CONFIG)),
            (_call, (math, stages, work, operands, 2, CONFIG)),
            (_call, (math, stages, work, operands, 3, CONFIG)),
        ],
        [4, 4, 4, 4],
        [CONFIG.registers, CONFIG.registers, CONFIG.registers, CONFIG.registers],
    )


@gluon.jit
def vector_buffer(stages: Stages, count: gl.tensor, SLOT: gl.constexpr) -> gl.shared_memory_descriptor:
    return stages.vectors.index(stage(stages.ring, count) * _VECTORS + SLOT)


@gluon.jit
def bias_buffer(stages: Stages, count: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.bias.index(stage(stages.ring, count))


@gluon.jit
def find_work(
    stops: gl.tensor, splits: gl.tensor, rows: gl.tensor, heads: gl.tensor, resident: gl.tensor, streamed: gl.tensor
) -> Work:
    """Programs that run together read the same rows."""
    tiles = gl.cdiv(resident, 2 * TILE)
    number, first = gl.program_id(0) // tiles, gl.program_id(0) % tiles * (2 * TILE)
    batch, split, head = number // heads // splits, number // heads % splits, number % heads
    return Work(batch, head, first, 2 * split, 2 * splits, stops, rows, heads, resident, streamed)


@gluon.jit
def place_of_row(work: Work, row: gl.tensor) -> Place:
    """The last row stands in for any beyond it."""
    return place_of(work.batch, gl.minimum(row, work.rows - 1), work.head, work.rows, work.heads)


@gluon.jit
def load_stops(work: Work, row: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Those of a job's two rows.

    They cannot be fetched a job ahead. If a `for` loop carries a value that only bounds an inner loop, Triton 3.6 takes
    it for dead, and keeps its first value.
    """
    return gl.load(work.stops + place_of_row(work, row).batch_row), gl.load(
        work.stops + place_of_row(work, row + 1).batch_row
    )


@gluon.jit
def count_steps(work: Work, first: gl.tensor, stop: gl.tensor, KEYS_RESIDENT: gl.constexpr) -> gl.tensor:
    if KEYS_RESIDENT:
        streamed = gl.where(first < stop, work.streamed_tokens, 0)
    else:
        streamed = gl.where(first < work.resident_tokens, stop, 0)
    return gl.cdiv(streamed, TILE)


@gluon.jit
def find_share(work: Work, row: gl.tensor, GROUP: gl.constexpr, KEYS_RESIDENT: gl.constexpr) -> Share:
    stops, first, exists = load_stops(work, row), work.first + GROUP // 2 * TILE, row + GROUP % 2 < work.rows
    stop = gl.where(exists, stops[GROUP % 2], 0)
    steps = count_steps(work, first, stop, KEYS_RESIDENT)
    job_steps = count_steps(work, work.first, gl.maximum(stops[0], stops[1]), KEYS_RESIDENT)
    return Share(place_of_row(work, row + GROUP % 2), first, exists, stop, steps, job_steps)


@gluon.jit
def resident_vector(
    stages: Stages, count: gl.tensor, SLOT: gl.constexpr, TILE_NUMBER: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    part = vector_buffer(stages, count, SLOT).slice(TILE_NUMBER * TILE, TILE)
    return part.load(gl.SliceLayout(1, result_layout(CONFIG.step)))


@gluon.jit
def take_resident(stages: Stages, count: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """A tile, and its vector, which means nothing unless the loader was given one."""
    wait_full(stages.ring, count)
    tile = buffer(stages.ring, count, GROUP).load(result_layout(CONFIG.width))
    vector = resident_vector(stages, count, GROUP // 2, GROUP % 2, CONFIG)
    release(stages.ring, count)
    return tile, vector


@gluon.jit
def streamed_tile(
    stages: Stages,
    count: gl.tensor,
    TENSOR: gl.constexpr,
    FIRST: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """The arithmetic takes an item in parts of CONFIG.step tokens, to fit its registers. This one begins at FIRST."""
    return buffer(stages.ring, count, 2 * TENSOR + GROUP % 2).slice(FIRST, CONFIG.step)


@gluon.jit
def streamed_vector(
    stages: Stages,
    count: gl.tensor,
    VECTOR: gl.constexpr,
    FIRST: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    part = vector_buffer(stages, count, VECTOR).slice(GROUP % 2 * TILE + FIRST, CONFIG.step)
    return part.load(gl.SliceLayout(0, result_layout(CONFIG.step)))[None, :]


@gluon.jit
def streamed_bias(
    stages: Stages, count: gl.tensor, FIRST: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    half = bias_buffer(stages, count).slice(GROUP // 2 * TILE, TILE)
    return half.slice(FIRST, CONFIG.step, 1).load(result_layout(CONFIG.step))


@gluon.jit
def pass_over(stages: Stages, count: gl.tensor, items: gl.tensor) -> gl.tensor:
    """Items that only other warpgroups need. Returns the count after them."""
    for _ in range(items):
        wait_full(stages.ring, count)
        release(stages.ring, count, ONLY_ASYNC=True)
        count += 1
    return count


@gluon.jit
def resident_tokens(share: Share, CONFIG: gl.constexpr) -> gl.tensor:
    return share.first + gl.arange(0, TILE, gl.SliceLayout(1, result_layout(CONFIG.step)))


@gluon.jit
def store_resident(view: View, share: Share, work: Work, tile: gl.tensor, CONFIG: gl.constexpr) -> None:
    tokens = gl.arange(0, TILE, gl.SliceLayout(1, tile.type.layout))
    features = gl.arange(0, CONFIG.width, gl.SliceLayout(0, tile.type.layout))
    live = tokens < gl.where(share.exists, work.resident_tokens - share.first, 0)
    # A partition does not know the kernel's constants, such as this stride.
    pointers, mask = token_addresses(View(*view[:5], 1), share.place, share.first, tokens, features, live, CONFIG)
    gl.store(pointers, tile.to(view.pointer.dtype.element_ty), mask)
