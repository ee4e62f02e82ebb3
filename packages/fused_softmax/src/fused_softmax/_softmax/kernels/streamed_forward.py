"""`forward.py` for a row too long to hold. A program owns one row, and reads it twice.

It writes an element only after its last read of it, so the output may be the input.
"""

import triton
import triton.language as tl

from .forward import fast_exp, form_logits, hidden_weight
from .tiles import Tile, by_thread, finish_issuing_loads, load, load_mask, locate, prefetch, store


@triton.jit
def _streamed_logits(
    input: tl.tuple,
    mask: tl.tuple | None,
    first_bias: tl.tuple | None,
    second_bias: tl.tuple | None,
    scale: tl.tensor | None,
    tile: Tile,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    x, masks = load(input, tile, 0, start, RAGGED), load_mask(mask, tile, 0, start, RAGGED)
    biases: tl.tuple = ()
    if first_bias is not None:
        biases += (load(first_bias, tile, 0, start, RAGGED),)
    if second_bias is not None:
        biases += (load(second_bias, tile, 0, start, RAGGED),)
    finish_issuing_loads(start, FENCE=True)
    return tl.where(masks != 0, form_logits(x, scale, biases), float("-inf")), masks != 0


@triton.jit
def _with_block(
    maxima: tl.tensor, sums: tl.tensor, logits: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each thread keeps a maximum and a sum of its own, so that no warp waits for another within a pass."""
    grouped = by_thread(logits, maxima.shape[0], VECTOR)
    new_maxima = tl.maximum(maxima, tl.max(tl.max(grouped, 2), 0))
    # While all logits so far are -inf, subtracting their maximum would give NaN.
    shifts = tl.where(new_maxima == float("-inf"), 0.0, new_maxima)
    added = tl.sum(tl.sum(fast_exp(grouped - shifts[None, :, None]), 2), 0)
    return new_maxima, sums * fast_exp(maxima - shifts) + added


@triton.jit
def streamed_forward_kernel(
    input: tl.tuple,
    output: tl.tuple,
    mask: tl.tuple | None,
    first_bias: tl.tuple | None,
    second_bias: tl.tuple | None,
    scale: tl.tensor | None,
    extents: tl.tuple,
    BLOCK_COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    THREADS: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    tile, _walk, _first_step, _end_step = locate(extents, 1, BLOCK_COLUMNS, VECTOR)
    maxima, sums = tl.full((THREADS,), float("-inf"), tl.float32), tl.zeros((THREADS,), tl.float32)
    # Only the last block needs its columns checked against the width. It is read once, and written first.
    last = (tile.width - 1) // BLOCK_COLUMNS * BLOCK_COLUMNS
    for start in range(0, last, BLOCK_COLUMNS):
        if PROBES > 0:
            prefetch(input, tile, 0, start + BLOCK_COLUMNS, PROBES)
        logits, _visible = _streamed_logits(input, mask, first_bias, second_bias, scale, tile, start, False)
        maxima, sums = _with_block(maxima, sums, logits, VECTOR)
    last_logits, last_visible = _streamed_logits(input, mask, first_bias, second_bias, scale, tile, last, True)
    maxima, sums = _with_block(maxima, sums, last_logits, VECTOR)
    row_max = tl.max(maxima)
    inverse = 1.0 / tl.sum(sums * fast_exp(maxima - row_max))

    # Only a row whose maximum is -inf can be wholly hidden.
    hidden_value = 0.0
    if mask is not None:
        if row_max == float("-inf"):
            seen = last_visible
            for start in range(0, last, BLOCK_COLUMNS):
                seen |= load_mask(mask, tile, 0, start, False) != 0
            hidden_value = tl.max(hidden_weight(seen, tile.width))

    store(output, tl.where(last_visible, fast_exp(last_logits - row_max) * inverse, hidden_value), tile, 0, last, True)
    # Going backwards meets first the blocks that are likeliest to be still in a cache.
    for distance in range(0, last, BLOCK_COLUMNS):
        start = last - BLOCK_COLUMNS - distance
        logits, visible = _streamed_logits(input, mask, first_bias, second_bias, scale, tile, start, False)
        store(output, tl.where(visible, fast_exp(logits - row_max) * inverse, hidden_value), tile, 0, start, False)
