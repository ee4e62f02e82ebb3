"""delta is each head's out . grad_out, less the gradient of its lse. One program owns a block of one query's heads."""

import triton
import triton.language as tl

from .operands import (
    UNSPECIALIZED,
    View,
    find_heads,
    in_pool,
    load_features,
    load_indices,
    load_keys,
    load_parts,
    locate_heads,
    multiply_parts,
    to_shift,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def deltas_kernel(
    out: View,
    grad_out: View,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    sinks: tl.tensor | None,
    deltas: tl.tensor,
    grad_sinks: tl.tensor | None,
    operands: tl.tuple | None,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`grad_sinks` gets each query's part. With q, the pool and the indices as `operands`, delta is corrected."""
    query, first_head = find_heads(tl.program_id(0), CONFIG)
    heads = first_head + tl.arange(0, CONFIG.block_heads)
    rows, exists = query * CONFIG.heads + heads, heads < CONFIG.heads
    shift = to_shift(tl.load(lse + rows, exists, float("-inf")))
    grads = load_features(
        grad_out, locate_heads(grad_out, query, heads), exists, 0, CONFIG.value_size, CONFIG.value_width
    )
    outs = load_features(out, locate_heads(out, query, heads), exists, 0, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1)
    sink_weight = 0.0
    if sinks is not None:  # The lse can round to below a huge sink.
        sink_weight = tl.exp(tl.minimum(tl.load(sinks + heads, exists).to(tl.float32) - shift, 0.0))
    if operands is not None:
        # With the exact delta, a row of dS would add up to zero. A sink counts as a key whose dP is zero.
        q, pool, indices = operands
        queries, error = load_parts(q, locate_heads(q, query, heads), exists, CONFIG), -sink_weight * delta
        for first in range(0, picks, CONFIG.block_keys):
            slots = load_indices(indices, query, first + tl.arange(0, CONFIG.block_keys), picks)
            live = in_pool(slots, pool_rows)
            keys = load_keys(pool, slots, live, grads.dtype, CONFIG)
            weights = tl.exp(multiply_parts(queries, keys) * scale - shift[:, None])
            error += tl.sum(tl.where(live[None, :], weights * (tl.dot(grads, keys[0].T) - delta[:, None]), 0.0), 1)
        delta += error
    delta -= tl.load(grad_lse + rows, exists, 0.0)
    delta = tl.where(shift == float("inf"), 0.0, delta)  # The gradient of an lse of -inf is often NaN.
    tl.store(deltas + rows, delta, exists)
    if sinks is not None:
        tl.store(grad_sinks + rows, -delta * sink_weight, exists)
