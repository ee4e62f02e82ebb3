"""output = softmax(scale * input + biases) over the visible positions of each row.

A program of `forward_kernel` owns BLOCK_ROWS whole rows at each step of its walk, and keeps in registers any bias
that the steps share. A program of `streamed_forward_kernel` owns one row, and reads it twice. Both write an element
only after their last read of it, so the output may be the input.
"""

import triton
import triton.language as tl

from .tiles import Tile, by_thread, finish_issuing_loads, load, load_mask, locate, prefetch, store


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    # One instruction, where `tl.exp` spends several more on subnormal results.
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` rounded to DTYPE, but still float32. What would overflow float16 is left as it is."""
    rounded = x.to(DTYPE).to(tl.float32)
    if DTYPE.is_fp16():
        rounded = tl.where(tl.abs(rounded) == float("inf"), x, rounded)
    return rounded


@triton.jit
def _logits(x: tl.tensor, scale: tl.tensor | None, biases: tl.tuple) -> tl.tensor:
    """Each step is rounded to the dtype that PyTorch would give it, which is float32 once two dtypes have met."""
    logits = x.to(tl.float32)
    if scale is not None:
        logits = _rounded(logits * scale, x.dtype)
    for index in tl.static_range(len(biases)):
        logits += biases[index].to(tl.float32)
        if biases[0].dtype == x.dtype and biases[index].dtype == x.dtype:
            logits = _rounded(logits, x.dtype)
    return logits


@triton.jit
def _load_chunks(
    operand: tl.tuple, tile: Tile, step: tl.tensor, CHUNKS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    chunks: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        chunks += (load(operand, tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1),)
    return chunks


@triton.jit
def _mask_chunks(
    mask: tl.tuple | None, tile: Tile, step: tl.tensor, CHUNKS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    chunks: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        chunks += (load_mask(mask, tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1),)
    return chunks


@triton.jit
def _with_hidden_values(
    results: tl.tuple,
    mask: tl.tuple,
    tile: Tile,
    step: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Set hidden positions to 0, and wholly hidden rows to 1 / width. Reading the mask again saves registers."""
    masks = _mask_chunks(mask, tile, step, CHUNKS, BLOCK_COLUMNS)
    seen = masks[0] != 0
    for chunk in tl.static_range(1, CHUNKS):
        seen |= masks[chunk] != 0
    mended: tl.tuple = ()
    hidden_value = _hidden_value(seen, tile.width)
    for chunk in tl.static_range(CHUNKS):
        mended += (tl.where(masks[chunk] != 0, results[chunk], hidden_value),)
    return mended


@triton.jit
def _hidden_value(seen: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.where(tl.max(seen.to(tl.int32), 1, keep_dims=True) == 0, 1.0 / width, 0.0)


@triton.jit
def _bias_chunk(
    bias: tl.tuple, held: tl.tensor, tile: Tile, step: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    if bias.held:
        values = held
    else:
        values = load(bias, tile, step, start, RAGGED)
    return values


@triton.jit
def forward_kernel(
    input: tl.tuple,
    output: tl.tuple,
    mask: tl.tuple | None,
    first_bias: tl.tuple | None,
    second_bias: tl.tuple | None,
    scale: tl.tensor | None,
    extents: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    VECTOR: tl.constexpr,
    PROBES: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    tile, _walk, first_step, end_step = locate(extents, BLOCK_ROWS, BLOCK_COLUMNS, VECTOR)
    # The compiler drops these loads for a bias that changes along the walk.
    if first_bias is not None:
        first_held = _load_chunks(first_bias, tile, first_step, CHUNKS, BLOCK_COLUMNS)
    if second_bias is not None:
        second_held = _load_chunks(second_bias, tile, first_step, CHUNKS, BLOCK_COLUMNS)

    for step in range(first_step, end_step):
        # Logits. The chunks are combined within each thread first, so that a row takes one reduction across threads.
        inputs = _load_chunks(input, tile, step, CHUNKS, BLOCK_COLUMNS)
        masks = _mask_chunks(mask, tile, step, CHUNKS, BLOCK_COLUMNS)
        if PROBES > 0:
            prefetch(input, tile, tl.minimum(step + 1, end_step - 1), 0, PROBES)
        finish_issuing_loads(step, FENCE)
        logits: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            biases: tl.tuple = ()
            if first_bias is not None:
                biases += (
                    _bias_chunk(first_bias, first_held[chunk], tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1),
                )
            if second_bias is not None:
                biases += (
                    _bias_chunk(
                        second_bias, second_held[chunk], tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1
                    ),
                )
            logits += (tl.where(masks[chunk] != 0, _logits(inputs[chunk], scale, biases), float("-inf")),)
        maxima = logits[0]
        for chunk in tl.static_range(1, CHUNKS):
            maxima = tl.maximum(maxima, logits[chunk])
        row_max = tl.max(maxima, 1, keep_dims=True)

        # Weights.
        weights: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            weights += (_exp(logits[chunk] - row_max),)
        sums = weights[0]
        for chunk in tl.static_range(1, CHUNKS):
            sums += weights[chunk]
        inverse = 1.0 / tl.sum(sums, 1, keep_dims=True)
        results: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            results += (weights[chunk] * inverse,)

        # Hidden positions are already 0, unless the row sum is NaN: it is wholly hidden, or holds NaN or inf.
        if mask is not None:
            if tl.max(tl.max((tile.live & (inverse != inverse)).to(tl.int32), 1), 0) != 0:
                results = _with_hidden_values(results, mask, tile, step, CHUNKS, BLOCK_COLUMNS)
        for chunk in tl.static_range(CHUNKS):
            store(output, results[chunk], tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1)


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
    return tl.where(masks != 0, _logits(x, scale, biases), float("-inf")), masks != 0


@triton.jit
def _with_block(
    maxima: tl.tensor, sums: tl.tensor, logits: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each thread keeps a maximum and a sum of its own, so that no warp waits for another within a pass."""
    grouped = by_thread(logits, maxima.shape[0], VECTOR)
    new_maxima = tl.maximum(maxima, tl.max(tl.max(grouped, 2), 0))
    # While all logits so far are -inf, subtracting their maximum would give NaN.
    shifts = tl.where(new_maxima == float("-inf"), 0.0, new_maxima)
    added = tl.sum(tl.sum(_exp(grouped - shifts[None, :, None]), 2), 0)
    return new_maxima, sums * _exp(maxima - shifts) + added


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
    inverse = 1.0 / tl.sum(sums * _exp(maxima - row_max))

    # Only a row whose maximum is -inf can be wholly hidden.
    hidden_value = 0.0
    if mask is not None:
        if row_max == float("-inf"):
            seen = last_visible
            for start in range(0, last, BLOCK_COLUMNS):
                seen |= load_mask(mask, tile, 0, start, False) != 0
            hidden_value = tl.max(_hidden_value(seen, tile.width))

    store(output, tl.where(last_visible, _exp(last_logits - row_max) * inverse, hidden_value), tile, 0, last, True)
    # Going backwards meets first the blocks that are likeliest to be still in a cache.
    for distance in range(0, last, BLOCK_COLUMNS):
        start = last - BLOCK_COLUMNS - distance
        logits, visible = _streamed_logits(input, mask, first_bias, second_bias, scale, tile, start, False)
        store(output, tl.where(visible, _exp(logits - row_max) * inverse, hidden_value), tile, 0, start, False)
