"""out = softmax(logits) v, with queries resident and keys streamed.

In the whole tiles, one tile's softmax runs while the previous tile's weights are multiplied by its values. If
CONFIG.optimistic, they also keep the maximum that the masked tiles found: bf16 weights have float32's range, so that
works unless a logit exceeds it by far, and the row sum shows afterwards whether one did.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..logits import LogitOptions
from ..softmax import NO_LOGIT, SAFE_ROW_SUM, advance_softmax, finish_rows
from ..tiles import View, head_of
from .claims import mark_for_retry
from .jobs import BIAS, GROUP_ROWS, HIDDEN_KEY, HIDDEN_QUERY, read_job
from .queues import Queues
from .rings import Ring, buffer, release, wait_full
from .warpgroup import (
    Tile,
    as_operand,
    as_rows_of,
    drop_resident,
    is_visible,
    masked_tiles,
    no_partial_sums,
    partial_sums,
    resident_data,
    resident_positions,
    resident_rows,
    result_layout,
    row_sums,
    start_product,
    store_result,
    take_resident,
    tile_logits,
    zero_hidden_rows,
    zeros,
)

# The optimistic pass subtracts the maximum in a fused multiply-add. Up to here, the rounding error that this leaves
# behind is smaller than that of a bf16 weight.
SAFE_ROW_MAX = gl.constexpr(2.0**16)


class ForwardOperands(NamedTuple):
    out: View
    schedule: gl.tensor
    logit_options: LogitOptions
    window: gl.tensor
    destination: gl.tuple
    """For `save_rows(destination, job, rows, finished)`, which stores the log-sum-exp."""


@gluon.jit
def _sums_and_largest(weights: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """`partial_sums`, and each thread's largest sum of a few weights, as an integer with the same bits.

    A weight matters to `finish_rows` only if it dwarfs the others, and then that sum stands for it. Comparing every
    weight would cost 4% of the time. Positive floats keep their order as integers, which compare three at a time.
    """
    # Fewer is more accurate, but the narrowest heads have too little matmul to hide the comparisons behind.
    FEW: gl.constexpr = 8 if CONFIG.value_width == 64 else 4
    gl.static_assert(weights.shape[1] % (8 * FEW) == 0, "a tile must hold whole groups of weights")
    groups = gl.sum(weights.reshape(GROUP_ROWS, weights.shape[1] // (8 * FEW), FEW, 8), 2)
    sums, largest = gl.sum(groups, 1), gl.max(groups.to(gl.int32, bitcast=True), 1)
    return gl.convert_layout(sums, result_layout(8)), gl.convert_layout(largest, result_layout(8))


@gluon.jit
def _add_values(out: gl.tensor, weights: gl.tensor, values: Ring, count: gl.tensor) -> gl.tensor:
    wait_full(values, count)
    out, weights = warpgroup_mma_wait(
        0, deps=[warpgroup_mma(weights, buffer(values, count), out, is_async=True), weights]
    )
    release(values, count, ONLY_ASYNC=True)
    return out


@gluon.jit
def forward(
    queues: Queues, operands: ForwardOperands, save_rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    jobs, queries, keys, values = queues.jobs, queues.resident[0], queues.first, queues.second
    options = operands.logit_options
    DTYPE: gl.constexpr = values.buffers.dtype
    gl.static_assert(
        values.buffers.dtype == gl.bfloat16 or not CONFIG.optimistic, "optimistic weights need float32's range"
    )
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        out = zeros(CONFIG.value_width)
        sums, largest = no_partial_sums(), no_partial_sums().to(gl.int32)
        row_max = gl.full([GROUP_ROWS], NO_LOGIT, gl.float32, gl.SliceLayout(1, result_layout(CONFIG.block_streamed)))
        if job.tiles > 0:
            q = take_resident(queries, query_count, CONFIG)
            stop = count + job.tiles

            # Masked tiles, one after the other. The last one leaves its weights for the next loop.
            weights = as_operand(zeros(CONFIG.block_streamed), DTYPE, CONFIG.value_width)
            for index in range(masked_tiles(job)):
                if index > 0:
                    out = _add_values(out, weights, values, count - 1)
                wait_full(keys.ring, count)
                scores = warpgroup_mma_wait(0, deps=[start_product(q, keys.ring, count)])
                tile = Tile(jobs, job_count, keys, count)
                logits = tile_logits(scores, options, None, tile, True, GROUP, CONFIG)
                logits = gl.where(is_visible(tile, operands.window, False, GROUP, CONFIG), logits, float("-inf"))
                exact_weights, rescale, row_max = advance_softmax(row_max, logits)
                sums = sums * as_rows_of(rescale, sums) + partial_sums(exact_weights)
                weights = as_operand(exact_weights, DTYPE, CONFIG.value_width)
                out *= as_rows_of(rescale, out)
                zero_hidden_rows(values, keys, count, HIDDEN_KEY)
                release(keys.ring, count, ONLY_ASYNC=True)
                count += 1

            # Whole tiles.
            row_bias = resident_data(jobs, job_count, BIAS, GROUP, CONFIG) if CONFIG.resident_bias else None
            fixed_bias = (-row_max if row_bias is None else row_bias - row_max) if CONFIG.optimistic else None
            wait_full(keys.ring, count, count < stop)
            for _ in range(count, stop):
                pending_scores = start_product(q, keys.ring, count)
                wait_full(values, count - 1)
                pending_out = warpgroup_mma(weights, buffer(values, count - 1), out, is_async=True)
                scores = warpgroup_mma_wait(1, deps=[pending_scores])
                tile = Tile(jobs, job_count, keys, count)
                logits = tile_logits(scores, options, fixed_bias, tile, False, GROUP, CONFIG)
                release(keys.ring, count, ONLY_ASYNC=True)
                if CONFIG.optimistic:
                    exact_weights = gl.exp2(logits)
                    tile_sums, tile_largest = _sums_and_largest(exact_weights, CONFIG)
                    sums, largest = sums + tile_sums, gl.maximum(largest, tile_largest)
                else:
                    exact_weights, rescale, row_max = advance_softmax(row_max, logits, row_bias)
                    sums = sums * as_rows_of(rescale, sums) + partial_sums(exact_weights)
                wait_full(keys.ring, count + 1, count + 1 < stop)  # It does the work of `pin_next_wait` too.
                out, weights, exact_weights = warpgroup_mma_wait(0, deps=[pending_out, weights, exact_weights])
                release(values, count - 1, ONLY_ASYNC=True)
                weights = as_operand(exact_weights, DTYPE, CONFIG.value_width)
                if not CONFIG.optimistic:
                    out *= as_rows_of(rescale, out)
                count += 1
            drop_resident(queries, query_count, CONFIG)
            query_count += 2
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
        save_rows(operands.destination, job, resident_rows(GROUP, CONFIG), finished)
        out_head = head_of(operands.out, job.batch, job.head, job.token, CONFIG)
        store_result(out_head, job, out * as_rows_of(finished.factor, out), finished.live, GROUP, CONFIG.value_size)
        job_count += 1
        job = read_job(jobs, job_count)
