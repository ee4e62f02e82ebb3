"""output = softmax(scale * input + biases) over the visible positions of each row.

A program owns BLOCK_ROWS whole rows at each step of its walk, and keeps in registers any bias that the steps share.
It writes an element only after its last read of it, so the output may be the input.
"""

import triton
import triton.language as tl

from .tiles import Tile, finish_issuing_loads, load, load_mask, locate, prefetch, store


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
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
def form_logits(x: tl.tensor, scale: tl.tensor | None, biases: tl.tuple) -> tl.tensor:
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
    hidden_value = hidden_weight(seen, tile.width)
    for chunk in tl.static_range(CHUNKS):
        mended += (tl.where(masks[chunk] != 0, results[chunk], hidden_value),)
    return mended


@triton.jit
def hidden_weight(seen: tl.tensor, width: tl.tensor) -> tl.tensor:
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
            logits += (tl.where(masks[chunk] != 0, form_logits(inputs[chunk], scale, biases), float("-inf")),)
        maxima = logits[0]
        for chunk in tl.static_range(1, CHUNKS):
            maxima = tl.maximum(maxima, logits[chunk])
        row_max = tl.max(maxima, 1, keep_dims=True)

        # Weights.
        weights: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            weights += (fast_exp(logits[chunk] - row_max),)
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
