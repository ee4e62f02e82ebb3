"""`backward.py` for a row too long to hold. A program owns one row, reads it twice, and sums nothing for a bias."""

import triton
import triton.language as tl

from .backward import Block, decoded, load_block, store_gradients, weighted_mean
from .tiles import Tile, by_thread, finish_issuing_loads, locate, prefetch


@triton.jit
def _streamed_block(
    output: tl.tuple,
    grad_output: tl.tuple,
    mask: tl.tuple | None,
    tile: Tile,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> Block:
    loaded = load_block(output, grad_output, mask, tile, 0, start, RAGGED)
    finish_issuing_loads(start, FENCE=True)
    return decoded(loaded)


@triton.jit
def _thread_sums(block: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """One sum for each thread, which takes no exchange between them and only one register."""
    return tl.sum(tl.sum(by_thread(block, THREADS, VECTOR), 2), 0)


@triton.jit
def streamed_backward_kernel(
    output: tl.tuple,
    grad_output: tl.tuple,
    mask: tl.tuple | None,
    grad_input: tl.tuple | None,
    grad_logits: tl.tuple | None,
    scale: tl.tensor | None,
    extents: tl.tuple,
    BLOCK_COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    THREADS: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    tile, _walk, _first_step, _end_step = locate(extents, 1, BLOCK_COLUMNS, VECTOR)
    products, totals = tl.zeros((1, BLOCK_COLUMNS), tl.float32), tl.zeros((THREADS,), tl.float32)
    # Only the last block needs its columns checked against the width. It is read once, and written first.
    last = (tile.width - 1) // BLOCK_COLUMNS * BLOCK_COLUMNS
    for start in range(0, last, BLOCK_COLUMNS):
        if PROBES > 0:
            prefetch(output, tile, 0, start + BLOCK_COLUMNS, PROBES)
            prefetch(grad_output, tile, 0, start + BLOCK_COLUMNS, PROBES)
        weights, grads, _visible = _streamed_block(output, grad_output, mask, tile, start, False)
        products, totals = tl.fma(weights, grads, products), totals + _thread_sums(weights, THREADS, VECTOR)
    last_block = _streamed_block(output, grad_output, mask, tile, last, True)
    products = tl.fma(last_block.weights, last_block.grads, products)
    totals += _thread_sums(last_block.weights, THREADS, VECTOR)
    mean_grad = weighted_mean(products, totals[None, :], output.pointer.dtype.element_ty)
    store_gradients(last_block, mean_grad, grad_input, grad_logits, scale, tile, 0, last, True)
    # Going backwards meets first the blocks that are likeliest to be still in a cache.
    for distance in range(0, last, BLOCK_COLUMNS):
        start = last - BLOCK_COLUMNS - distance
        block = _streamed_block(output, grad_output, mask, tile, start, False)
        store_gradients(block, mean_grad, grad_input, grad_logits, scale, tile, 0, start, False)
