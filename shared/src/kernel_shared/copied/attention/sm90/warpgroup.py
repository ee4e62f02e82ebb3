"""The steps that the math warpgroups of all three kernels share. GROUP is 0 or 1. Resident tokens lie on the rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...layouts import result_layout
from ...rings import Ring, rewrite
from ..logits import LogitOptions, form_logits, pair_logits
from ..pairs import Pairs
from .jobs import BIAS, COARSE, FINE, GROUP_ROWS, LABEL, POSITION, START, Channel, Job, token_data

_CLEANED_ROWS = gl.constexpr(32)


class Tile(NamedTuple):
    """Where the tokens' data for one step lies."""

    jobs: Channel
    job_count: gl.tensor
    stream: Channel
    count: gl.tensor


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, COLUMNS], gl.float32, result_layout(COLUMNS))


@gluon.jit
def no_partial_sums() -> gl.tensor:
    return zeros(8)


@gluon.jit
def partial_sums(tile: gl.tensor) -> gl.tensor:
    """Each thread's own part of the row sums, which takes no exchange between threads."""
    return gl.convert_layout(gl.sum(tile.reshape(GROUP_ROWS, tile.shape[1] // 8, 8), 1), result_layout(8))


@gluon.jit
def row_sums(partial: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(partial, 1), gl.SliceLayout(1, result_layout(CONFIG.block_streamed)))


@gluon.jit
def as_operand(tile: gl.tensor, DTYPE: gl.constexpr, result: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile.to(DTYPE), gl.DotOperandLayout(0, result.type.layout, 2))


@gluon.jit
def masked_tiles(job: Job) -> gl.tensor:
    """For a job that has tiles.

    The loop over them must be known to run. ptxas 12.8 computes a resident tile's matmul descriptors once, just inside
    that loop's guard, and also uses them in the loop over whole tiles: with no masked tile, they are garbage.
    """
    gl.assume(job.masked_tiles > 0)
    return job.masked_tiles


@gluon.jit
def resident_data(
    jobs: Channel, count: gl.tensor, FIELD: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    own = token_data(jobs, count, FIELD).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    return own.load(gl.SliceLayout(1, result_layout(CONFIG.block_streamed)))


@gluon.jit
def resident_positions(jobs: Channel, count: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return resident_data(jobs, count, POSITION, GROUP, CONFIG).to(gl.int32, bitcast=True)


@gluon.jit
def own_positions(jobs: Channel, count: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    """For `zero_rows`."""
    return token_data(jobs, count, POSITION).slice(GROUP * GROUP_ROWS, GROUP_ROWS)


@gluon.jit
def resident_rows(GROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, result_layout(CONFIG.block_streamed)))


@gluon.jit
def streamed_data(stream: Channel, count: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return token_data(stream, count, FIELD).load(gl.SliceLayout(0, result_layout(stream.token_data.shape[1])))


@gluon.jit
def streamed_positions(stream: Channel, count: gl.tensor) -> gl.tensor:
    return streamed_data(stream, count, POSITION).to(gl.int32, bitcast=True)


@gluon.jit
def locate_pairs(job: Job, tile: Tile, KEYS_RESIDENT: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> Pairs:
    """For a tile that has arrived. Unless the loader gives a START, the result means nothing."""
    start = 0
    if CONFIG.indices:
        # As a scalar, so that the compiler knows the columns to be consecutive.
        starts = token_data(tile.stream, tile.count, START).slice(0, 32).load(gl.BlockedLayout([1], [32], [4], [0]))
        start = gl.max(starts.to(gl.int32, bitcast=True), 0) // CONFIG.block_streamed * CONFIG.block_streamed
    rows = (job.token + resident_rows(GROUP, CONFIG))[:, None]
    columns = (start + gl.arange(0, CONFIG.block_streamed, gl.SliceLayout(0, rows.type.layout)))[None, :]
    return Pairs(job.batch, job.head, columns, rows) if KEYS_RESIDENT else Pairs(job.batch, job.head, rows, columns)


@gluon.jit
def await_scores(
    pending: gl.tensor, LATER: gl.constexpr, tile: Tile, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The product that was started before the LATER ones, and the streamed BIAS, which the compiler drops if unused.

    Shared memory answers slowly while matmuls run, so the bias is asked for first if there are registers to hold it.
    """
    if CONFIG.block_streamed <= 64:
        bias = streamed_data(tile.stream, tile.count, BIAS)
    scores = warpgroup_mma_wait(LATER, deps=[pending])
    if CONFIG.block_streamed > 64:
        bias = streamed_data(tile.stream, tile.count, BIAS)
    return scores, bias


@gluon.jit
def tile_logits(
    scores: gl.tensor,
    options: LogitOptions,
    row_bias: gl.tensor | None,
    column_bias: gl.tensor,
    pair_bias: gl.tensor,
    tile: Tile,
    MASKED: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """The logits as `jobs.py` defines them, unmasked. The first biases are the resident and the streamed BIAS."""
    if options.bias is not None:
        if CONFIG.streamed_bias:
            logits = pair_logits(scores, options, pair_bias, column_bias[None, :])
        else:
            logits = pair_logits(scores, options, pair_bias, None if row_bias is None else row_bias[:, None])
    elif MASKED and CONFIG.resident_bias and CONFIG.streamed_bias:
        coarse = resident_data(tile.jobs, tile.job_count, COARSE, GROUP, CONFIG)[:, None]
        coarse += streamed_data(tile.stream, tile.count, COARSE)[None, :]
        fine = resident_data(tile.jobs, tile.job_count, FINE, GROUP, CONFIG)[:, None]
        fine += column_bias[None, :]
        logits = form_logits(scores, options, coarse + fine)
    elif CONFIG.streamed_bias:
        logits = form_logits(scores, options, column_bias[None, :], None if row_bias is None else row_bias[:, None])
    else:
        logits = form_logits(scores, options, None if row_bias is None else row_bias[:, None])
    return logits


@gluon.jit
def is_visible(
    tile: Tile, window: gl.tensor | None, KEYS_RESIDENT: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The mask of a masked tile."""
    rows = resident_positions(tile.jobs, tile.job_count, GROUP, CONFIG)[:, None]
    columns = streamed_positions(tile.stream, tile.count)[None, :]
    queries, keys = (columns, rows) if KEYS_RESIDENT else (rows, columns)
    if window is None:
        visible = queries >= keys
    else:
        visible = (queries - keys).to(gl.uint32) < window.to(gl.uint32)
    if CONFIG.labels:
        own = resident_data(tile.jobs, tile.job_count, LABEL, GROUP, CONFIG).to(gl.int32, bitcast=True)
        visible &= own[:, None] == streamed_data(tile.stream, tile.count, LABEL).to(gl.int32, bitcast=True)[None, :]
    return visible


@gluon.jit
def zero_rows(tile: gl.shared_memory_descriptor, positions: gl.shared_memory_descriptor, hidden: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = tile.shape[0]
    gl.static_assert(ROWS % _CLEANED_ROWS.value == 0, "a tile is cleaned in whole slices")
    for first in gl.static_range(0, ROWS, _CLEANED_ROWS):
        own = positions.slice(first, _CLEANED_ROWS).load(gl.SliceLayout(1, LAYOUT))
        kept_bits = gl.where(own.to(gl.int32, bitcast=True) == hidden, 0, -1).to(gl.int16)
        rows = tile.slice(first, _CLEANED_ROWS)
        bits = rows.load(LAYOUT).to(gl.int16, bitcast=True) & kept_bits[:, None]
        rows.store(bits.to(tile.dtype, bitcast=True))


@gluon.jit
def has_hidden(positions: gl.shared_memory_descriptor, HIDDEN: gl.constexpr) -> gl.tensor:
    """Each warp reads them all, so that none waits for another."""
    own = positions.load(gl.SliceLayout(0, gl.BlockedLayout([1, positions.shape[0] // 32], [1, 32], [4, 1], [1, 0])))
    return gl.max((own.to(gl.int32, bitcast=True) == HIDDEN).to(gl.int32), 0) != 0


@gluon.jit
def zero_hidden_rows(ring: Ring, stream: Channel, count: gl.tensor, HIDDEN: gl.constexpr) -> None:
    """Zero a tile's hidden tokens, since a weight of zero would not remove a NaN.

    Both warpgroups do this and write the same values, so neither has to wait for the other.
    """
    positions = token_data(stream, count, POSITION)
    if has_hidden(positions, HIDDEN):
        rewrite(ring, count, zero_rows, (positions, HIDDEN))
