# A copy of shared/src/kernel_shared/copied/attention/sm90/forward.py. Edit that file and run `nox -s sync`.
"""out = softmax(logits) v, with queries resident and keys streamed.

In the whole tiles, one tile's softmax runs while the previous tile's weights are multiplied by its values. If
SETUP.optimistic, they also keep the maximum that the masked tiles found: bf16 weights have float32's range, so that
works unless a logit exceeds it by far, and the sum of the weights shows afterwards whether one did. The largest weight
is then no longer an exact 1, so it is kept for `output_divisor`.

Launch it without `enable_fp_fusion`. Fused into the subtraction of the maximum, the product that gave the maximum would
leave its rounding error behind, which for huge logits overflows the exponential.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..tiles import LOG2_E, NO_LOGIT, SAFE_WEIGHT, head_of, output_divisor
from .jobs import BIAS, GROUP_ROWS, HIDDEN_KEY, HIDDEN_QUERY, Channel, read_job
from .queues import Queues
from .rings import Ring, buffer, release, wait_full
from .schedule import mark_for_retry
from .warpgroup import (
    as_operand,
    as_rows_of,
    drop_resident,
    masked_gate_terms,
    masked_tiles,
    no_partial_sums,
    partial_sums,
    resident_positions,
    resident_rows,
    resident_term,
    result_layout,
    row_sums,
    start_product,
    store_result,
    streamed_positions,
    streamed_term,
    take_resident,
    within_window,
    zero_hidden_rows,
    zeros,
)

# The optimistic pass does fuse that product. Up to here, its rounding error is smaller than that of a bf16 weight.
SAFE_PEAK = gl.constexpr(2.0**16)


@gluon.jit
def _sums_and_largest(weights: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """`partial_sums`, and each thread's largest sum of a few weights, as an integer with the same bits.

    A weight matters to `output_divisor` only if it dwarfs the others, and then that sum stands for it. Comparing every
    weight would cost 4% of the time. Positive floats keep their order as integers, which compare three at a time.
    """
    # Fewer is more accurate, but the narrowest heads have too little matmul to hide the comparisons behind.
    FEW: gl.constexpr = 8 if SPEC.value_width == 64 else 4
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
def _whole_tile_weights(
    scores: gl.tensor,
    peak: gl.tensor,
    bias: gl.tensor,
    keys: Channel,
    count: gl.tensor,
    scale: gl.tensor,
    SETUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The weights, and the maximum that they are relative to. Unless SETUP.gated, `scale` must be positive."""
    if SETUP.gated:
        logits = gl.fma(scores, scale, streamed_term(keys, count, BIAS)[None, :])
        release(keys.ring, count, ONLY_ASYNC=True)
        shift = peak - bias
        if not SETUP.optimistic:
            tile_peak = gl.max(logits, 1)
            # Not the new peak minus the bias, whose rounding under a huge bias could put an exponent above zero.
            peak, shift = gl.maximum(peak, tile_peak + bias), gl.maximum(shift, tile_peak)
        exponents = logits - shift[:, None]
    else:
        release(keys.ring, count, ONLY_ASYNC=True)
        if SETUP.optimistic:
            exponents = gl.fma(scores, scale, -peak[:, None])
        else:
            peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            exponents = scores * scale - peak[:, None]
    return gl.exp2(exponents), peak


@gluon.jit
def attend(
    queues: Queues,
    operands: gl.tuple,
    save_rows: gl.constexpr,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    SETUP: gl.constexpr,
) -> None:
    """`save_rows(saved, job, rows, lse, live)` stores the log-sum-exp."""
    jobs, queries, keys, values = queues.jobs, queues.resident[0], queues.first, queues.second
    out_view, schedule, scale, window, saved = operands
    scale *= LOG2_E
    DTYPE: gl.constexpr = values.buffers.dtype
    job_count, query_count, count = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    job = read_job(jobs, job_count)
    while job.tiles >= 0:
        out = zeros(SPEC.value_width)
        totals, largest = no_partial_sums(), no_partial_sums().to(gl.int32)
        peak = gl.full([GROUP_ROWS], NO_LOGIT, gl.float32, gl.SliceLayout(1, result_layout(SETUP.step)))
        if job.tiles > 0:
            q = take_resident(queries, query_count, SETUP)
            stop = count + job.tiles

            # Masked tiles, one after the other. The last one leaves its weights for the next loop.
            weights = as_operand(zeros(SETUP.step), DTYPE, SPEC.value_width)
            for index in range(masked_tiles(job)):
                if index > 0:
                    out = _add_values(out, weights, values, count - 1)
                wait_full(keys.ring, count)
                logits = warpgroup_mma_wait(0, deps=[start_product(q, keys.ring, count)])
                if SETUP.gated:
                    logits = gl.fma(logits, scale, masked_gate_terms(jobs, job_count, keys, count, GROUP, SETUP))
                else:
                    logits *= scale
                positions = resident_positions(jobs, job_count, GROUP, SETUP)
                distance = positions[:, None] - streamed_positions(keys, count)[None, :]
                logits = gl.where(within_window(distance, window), logits, float("-inf"))
                new_peak = gl.maximum(peak, gl.max(logits, 1))
                exact_weights = gl.exp2(logits - new_peak[:, None])
                rescale = gl.exp2(peak - new_peak)
                peak, totals = new_peak, totals * as_rows_of(rescale, totals) + partial_sums(exact_weights)
                weights = as_operand(exact_weights, DTYPE, SPEC.value_width)
                out *= as_rows_of(rescale, out)
                zero_hidden_rows(values, keys, count, HIDDEN_KEY)
                release(keys.ring, count, ONLY_ASYNC=True)
                count += 1

            # Whole tiles.
            bias = resident_term(jobs, job_count, BIAS, GROUP, SETUP)
            wait_full(keys.ring, count, count < stop)
            for _ in range(count, stop):
                pending_scores = start_product(q, keys.ring, count)
                wait_full(values, count - 1)
                pending_out = warpgroup_mma(weights, buffer(values, count - 1), out, is_async=True)
                scores = warpgroup_mma_wait(1, deps=[pending_scores])
                exact_weights, new_peak = _whole_tile_weights(scores, peak, bias, keys, count, scale, SETUP)
                if SETUP.optimistic:
                    sums, tile_largest = _sums_and_largest(exact_weights, SPEC)
                    totals, largest = totals + sums, gl.maximum(largest, tile_largest)
                else:
                    rescale = gl.exp2(peak - new_peak)
                    peak, totals = new_peak, totals * as_rows_of(rescale, totals) + partial_sums(exact_weights)
                # This wait also keeps ptxas from moving the next one above the exponentials.
                wait_full(keys.ring, count + 1, count + 1 < stop)
                out, weights, exact_weights = warpgroup_mma_wait(0, deps=[pending_out, weights, exact_weights])
                release(values, count - 1, ONLY_ASYNC=True)
                weights = as_operand(exact_weights, DTYPE, SPEC.value_width)
                if not SETUP.optimistic:
                    out *= as_rows_of(rescale, out)
                count += 1
            drop_resident(queries, query_count, SETUP)
            query_count += 2
            out = _add_values(out, weights, values, count - 1)

        job = read_job(jobs, job_count)
        total = row_sums(totals, SETUP)
        live = (resident_positions(jobs, job_count, GROUP, SETUP) != HIDDEN_QUERY) & (total != 0)
        release(jobs.ring, job_count)
        save_rows(saved, job, resident_rows(GROUP, SETUP), peak + gl.log2(total), live)
        if SETUP.optimistic:
            mark_for_retry(schedule, job.work, live & ~((total < SAFE_WEIGHT) & (gl.abs(peak) < SAFE_PEAK)))
            row_largest = gl.convert_layout(gl.max(largest, 1), total.type.layout)
            total = output_divisor(total, row_largest.to(gl.float32, bitcast=True))
        out_head = head_of(out_view, job.batch, job.head, job.token, SPEC)
        store_result(out_head, job, out * as_rows_of(1 / total, out), live, GROUP, SPEC.value_size)
        job_count += 1
        job = read_job(jobs, job_count)
