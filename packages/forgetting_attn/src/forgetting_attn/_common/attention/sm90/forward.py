# A copy of shared/src/kernel_shared/copied/attention/sm90/forward.py. Edit that file and run `nox -s sync`.
"""out = softmax(logits) v, with queries resident and keys streamed.

In the whole tiles, one tile's softmax runs while the previous tile's weights are multiplied by its values. If
CONFIG.optimistic, they also keep the maximum that the masked tiles found: bf16 weights have float32's range, so that
works unless a logit exceeds it by far, and the row sum shows afterwards whether one did.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...layouts import as_rows_of, result_layout
from ...rings import Ring, release, wait_full
from ..logits import LogitOptions
from ..pairs import drop, load_bias, rescale_kept
from ..schedule import Schedule
from ..softmax import NO_LOGIT, SAFE_ROW_SUM, advance_softmax, finish_rows, start_from_sinks
from ..splits import Partials, store_statistics
from ..tiles import View, head_of
from .claims import mark_for_retry
from .jobs import BIAS, GROUP_ROWS, HIDDEN_KEY, HIDDEN_QUERY, Job, read_job
from .products import (
    Resident,
    await_totals,
    drop_resident,
    scale_rows,
    start_adding,
    start_product,
    take_resident,
    zero_totals,
)
from .queues import Queues
from .results import is_stored, store_result, store_split_result
from .warpgroup import (
    Tile,
    as_operand,
    await_scores,
    is_visible,
    locate_pairs,
    masked_tiles,
    no_partial_sums,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    row_sums,
    tile_logits,
    zero_hidden_rows,
    zeros,
)

# The optimistic pass subtracts the maximum in a fused multiply-add. Up to here, the rounding error that this leaves
# behind is smaller than that of a bf16 weight.
SAFE_ROW_MAX = gl.constexpr(2.0**16)


class ForwardOperands(NamedTuple):
    out: View
    schedule: Schedule | None
    logit_options: LogitOptions
    window: gl.tensor | None
    destination: gl.tuple
    """For `save_rows(destination, job, rows, finished)`, which stores the log-sum-exp."""
    partials: Partials | None
    """For jobs that are one of several splits, which an optimistic launch never has."""


@gluon.jit
def _sums_and_largest(weights: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """`partial_sums`, and each thread's largest sum of a few weights, as an integer with the same bits.

    A weight matters to `finish_rows` only if it dwarfs the others, and then that sum stands for it. Comparing every
    weight would cost 4% of the time. Positive floats keep their order as integers, which compare three at a time.
    """
    # Fewer is more accurate, but the narrowest heads have too little matmul to hide the comparisons behind.
    FEW: gl.constexpr = 8 if CONFIG.value_width <= 64 else 4
    gl.static_assert(weights.shape[1] % (8 * FEW) == 0, "a tile must hold whole groups of weights")
    groups = gl.sum(weights.reshape(GROUP_ROWS, weights.shape[1] // (8 * FEW), FEW, 8), 2)
    sums, largest = gl.sum(groups, 1), gl.max(groups.to(gl.int32, bitcast=True), 1)
    return gl.convert_layout(sums, result_layout(8)), gl.convert_layout(largest, result_layout(8))


@gluon.jit
def _add_values(out: gl.tuple, weights: gl.tensor, values: Ring, count: gl.tensor) -> gl.tuple:
    wait_full(values, count)
    out = await_totals(start_adding(out, weights, values, count), (weights,))[0]
    release(values, count, ONLY_ASYNC=True)
    return out


@gluon.jit
def _add_masked_tile(
    out: gl.tuple,
    row_max: gl.tensor,
    sums: gl.tensor,
    q: Resident,
    tile: Tile,
    values: Ring,
    job: Job,
    operands: ForwardOperands,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """All but the product with its values, for which it returns the weights."""
    keys, count, options = tile.stream, tile.count, operands.logit_options
    wait_full(keys.ring, count)
    pending_scores = start_product(q, keys.ring, count, CONFIG)
    pairs = locate_pairs(job, tile, False, GROUP, CONFIG)
    pair_bias = load_bias(options.bias, pairs, CONFIG)
    scores, column_bias = await_scores(pending_scores, 0, tile, CONFIG)
    logits = tile_logits(scores, options, None, column_bias, pair_bias, tile, True, GROUP, CONFIG)
    logits = gl.where(is_visible(tile, operands.window, False, GROUP, CONFIG), logits, float("-inf"))
    exact_weights, rescale, row_max = advance_softmax(row_max, logits)
    sums = sums * as_rows_of(rescale, sums) + partial_sums(exact_weights)
    weights = as_operand(drop(exact_weights, options.dropout, pairs), values.buffers.dtype, out[0])
    out = scale_rows(out, rescale)
    zero_hidden_rows(values, keys, count, HIDDEN_KEY)
    release(keys.ring, count, ONLY_ASYNC=True)
    return out, weights, row_max, sums


@gluon.jit
def forward(
    queues: Queues, operands: ForwardOperands, save_rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    jobs, queries, keys, values = queues.jobs, queues.resident[0], queues.first, queues.second
    options = operands.logit_options
    DTYPE: gl.constexpr = values.buffers.dtype
    # With two programs on a multiprocessor, registers are too few to overlap them, and other warps fill the gaps.
    OVERLAP: gl.constexpr = CONFIG.programs == 1
    gl.static_assert(
        values.buffers.dtype == gl.bfloat16 or not CONFIG.optimistic, "optimistic weights need float32's range"
    )
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        out = zero_totals(values, CONFIG.value_columns)
        sums, largest = no_partial_sums(), no_partial_sums().to(gl.int32)
        row_max = gl.full([GROUP_ROWS], NO_LOGIT, gl.float32, gl.SliceLayout(1, result_layout(CONFIG.block_streamed)))
        if options.sinks is not None:
            sink, weight = start_from_sinks(options.sinks, job.head, job.split)
            row_max, sums = gl.zeros_like(row_max) + sink, sums + weight / sums.shape[1]
        if job.tiles > 0:
            q = take_resident(queries, 2 * query_count + GROUP, CONFIG.key_columns, CONFIG)
            stop = count + job.tiles - job.place if CONFIG.trailing_masks else count + job.tiles

            # Masked tiles, one after the other. The last one leaves its weights for the next loop.
            weights = as_operand(zeros(CONFIG.block_streamed), DTYPE, out[0])
            for index in range(masked_tiles(job)):
                if index > 0:
                    out = _add_values(out, weights, values, count - 1)
                tile = Tile(jobs, job_count, keys, count)
                out, weights, row_max, sums = _add_masked_tile(
                    out, row_max, sums, q, tile, values, job, operands, GROUP, CONFIG
                )
                count += 1

            # Whole tiles.
            row_bias = resident_data(jobs, job_count, BIAS, GROUP, CONFIG) if CONFIG.resident_bias else None
            fixed_bias = (-row_max if row_bias is None else row_bias - row_max) if CONFIG.optimistic else None
            wait_full(keys.ring, count, count < stop)
            for _ in range(count, stop):
                if not OVERLAP:
                    out = _add_values(out, weights, values, count - 1)
                pending_scores = start_product(q, keys.ring, count, CONFIG)
                if OVERLAP:
                    wait_full(values, count - 1)
                    pending_out = start_adding(out, weights, values, count - 1)
                tile = Tile(jobs, job_count, keys, count)
                pairs = locate_pairs(job, tile, False, GROUP, CONFIG)
                pair_bias = load_bias(options.bias, pairs, CONFIG)
                scores, column_bias = await_scores(pending_scores, len(out) if OVERLAP else 0, tile, CONFIG)
                logits = tile_logits(scores, options, fixed_bias, column_bias, pair_bias, tile, False, GROUP, CONFIG)
                release(keys.ring, count, ONLY_ASYNC=True)
                if CONFIG.optimistic:
                    exact_weights = gl.exp2(logits)
                    tile_sums, tile_largest = _sums_and_largest(exact_weights, CONFIG)
                    sums, largest = sums + tile_sums, gl.maximum(largest, tile_largest)
                else:
                    exact_weights, rescale, row_max = advance_softmax(row_max, logits, row_bias)
                    sums = sums * as_rows_of(rescale, sums) + partial_sums(exact_weights)
                exact_weights = drop(exact_weights, options.dropout, pairs)
                wait_full(keys.ring, count + 1, count + 1 < stop)  # It does the work of `pin_next_wait` too.
                if OVERLAP:
                    out, held = await_totals(pending_out, (weights, exact_weights))
                    release(values, count - 1, ONLY_ASYNC=True)
                    exact_weights = held[1]
                weights = as_operand(exact_weights, DTYPE, out[0])
                if not CONFIG.optimistic:
                    out = scale_rows(out, rescale)
                count += 1
            if CONFIG.trailing_masks:
                gl.static_assert(not CONFIG.optimistic, "these tiles would change the maximum")
                for _ in range(job.place):
                    out = _add_values(out, weights, values, count - 1)
                    tile = Tile(jobs, job_count, keys, count)
                    out, weights, row_max, sums = _add_masked_tile(
                        out, row_max, sums, q, tile, values, job, operands, GROUP, CONFIG
                    )
                    count += 1
            drop_resident(q, CONFIG)
            query_count += 1
            out = _add_values(out, weights, values, count - 1)

        job = read_job(jobs, job_count)
        row_sum = row_sums(sums, CONFIG)
        real = resident_positions(jobs, job_count, GROUP, CONFIG) != HIDDEN_QUERY
        release(jobs.ring, job_count)
        if CONFIG.optimistic:
            row_largest = gl.convert_layout(gl.max(largest, 1), row_sum.type.layout).to(gl.float32, bitcast=True)
            finished = finish_rows(row_max, row_sum, real, row_largest)
            safe = (row_sum < SAFE_ROW_SUM) & (gl.abs(row_max) < SAFE_ROW_MAX)
            mark_for_retry(operands.schedule, job.work, finished.live & ~safe)
        else:
            finished = finish_rows(row_max, row_sum, real)
        rows, out = resident_rows(GROUP, CONFIG), [rescale_kept(part, options.dropout) for part in out]
        if operands.partials is not None and not CONFIG.optimistic and job.splits > 1:
            entries, row_max = job.first_entry + rows * job.entry_stride, gl.where(real, row_max, NO_LOGIT)
            store_statistics(operands.partials, entries, is_stored(job, rows), row_max, gl.where(real, row_sum, 0.0))
            store_split_result(operands.partials.out, job, out, real, GROUP, CONFIG.value_width)
        else:
            save_rows(operands.destination, job, rows, finished)
            out_head = head_of(operands.out, job.batch, job.head, job.token, CONFIG)
            store_result(out_head, job, scale_rows(out, finished.factor), finished.live, GROUP, CONFIG.value_size)
        job_count += 1
        job = read_job(jobs, job_count)
