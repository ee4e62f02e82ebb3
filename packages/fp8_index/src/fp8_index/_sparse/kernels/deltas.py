"""delta is each head's out . grad_out, less the gradient of its lse. One program owns a block of one query's heads."""

import triton
import triton.language as tl

from .operands import View, find_heads, load_features, locate_heads, to_shift


@triton.jit
def deltas_kernel(
    out: View,
    grad_out: View,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    sinks: tl.tensor | None,
    deltas: tl.tensor,
    grad_sinks: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> None:
    """`grad_sinks` gets each query's part."""
    query, first_head = find_heads(tl.program_id(0), CONFIG)
    heads = first_head + tl.arange(0, CONFIG.block_heads)
    rows, exists = query * CONFIG.heads + heads, heads < CONFIG.heads
    shift = to_shift(tl.load(lse + rows, exists, float("-inf")))
    grads = load_features(
        grad_out, locate_heads(grad_out, query, heads), exists, 0, CONFIG.value_size, CONFIG.value_width
    )
    outs = load_features(out, locate_heads(out, query, heads), exists, 0, CONFIG.value_size, CONFIG.value_width)
    delta = tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1) - tl.load(grad_lse + rows, exists, 0.0)
    delta = tl.where(shift == float("inf"), 0.0, delta)  # The gradient of an lse of -inf is often NaN.
    tl.store(deltas + rows, delta, exists)
    if sinks is not None:
        tl.store(grad_sinks + rows, -delta * tl.exp(tl.load(sinks + heads, exists).to(tl.float32) - shift), exists)
