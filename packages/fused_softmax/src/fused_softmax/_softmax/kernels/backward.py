"""grad_logits = output * (grad_output - its mean, weighted by output) at visible positions, and 0 at hidden ones.

The input's gradient is `scale * grad_logits`. Programs own the same rows as in the forward pass. `backward_kernel`
also sums `grad_logits`, in a fixed order: over its walk for the biases that the steps share, and over each tile's rows
for those that the rows share. Any target may be `None`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Tile, finish_issuing_loads, load, load_mask, locate, prefetch, store, store_row_sum


class Block(NamedTuple):
    weights: tl.tensor
    grads: tl.tensor
    """The weights' gradients, which are 0 at hidden positions. Both are float32."""
    visible: tl.tensor


@triton.jit
def load_block(
    output: tl.tuple,
    grad_output: tl.tuple,
    mask: tl.tuple | None,
    tile: Tile,
    step: tl.tensor,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    weights = load(output, tile, step, start, RAGGED)
    grads = load(grad_output, tile, step, start, RAGGED)
    return weights, grads, load_mask(mask, tile, step, start, RAGGED)


@triton.jit
def decoded(loaded: tl.tuple) -> Block:
    weights, grads, mask_values = loaded
    visible = mask_values != 0
    # A loss such as log(output) sends infinite gradients to the hidden positions.
    return Block(weights.to(tl.float32), tl.where(visible, grads.to(tl.float32), 0.0), visible)


@triton.jit
def weighted_mean(products: tl.tensor, weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Weights that were rounded to DTYPE no longer add up to 1, which beside one near 1 would swamp the gradient."""
    mean = tl.sum(products, 1, keep_dims=True)
    if not DTYPE.is_fp32():
        mean *= 2 - tl.sum(weights, 1, keep_dims=True)  # As good as dividing by a sum so close to 1.
    return mean


@triton.jit
def store_gradients(
    block: Block,
    mean_grad: tl.tensor,
    grad_input: tl.tuple | None,
    grad_logits: tl.tuple | None,
    scale: tl.tensor | None,
    tile: Tile,
    step: tl.tensor,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Also returns the logits' gradient."""
    gradient = tl.where(block.visible, block.weights * (block.grads - mean_grad), 0.0)
    if grad_logits is not None:
        store(grad_logits, gradient, tile, step, start, RAGGED)
    if grad_input is not None:
        if scale is None:
            store(grad_input, gradient, tile, step, start, RAGGED)
        else:
            store(grad_input, gradient * scale, tile, step, start, RAGGED)
    return gradient


@triton.jit
def backward_kernel(
    output: tl.tuple,
    grad_output: tl.tuple,
    mask: tl.tuple | None,
    grad_input: tl.tuple | None,
    grad_logits: tl.tuple | None,
    walk_sums: tl.tuple | None,
    row_sums: tl.tuple | None,
    scale: tl.tensor | None,
    extents: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    VECTOR: tl.constexpr,
    PROBES: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    tile, walk, first_step, end_step = locate(extents, BLOCK_ROWS, BLOCK_COLUMNS, VECTOR)
    sums: tl.tuple = ()
    for _chunk in tl.static_range(CHUNKS):
        sums += (tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32),)

    for step in range(first_step, end_step):
        loaded: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            loaded += (load_block(output, grad_output, mask, tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1),)
        if PROBES > 0:
            prefetch(output, tile, tl.minimum(step + 1, end_step - 1), 0, PROBES)
            prefetch(grad_output, tile, tl.minimum(step + 1, end_step - 1), 0, PROBES)
        finish_issuing_loads(step, FENCE)
        blocks: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            blocks += (decoded(loaded[chunk]),)
        # Triton 3.6 forgets the field names of a record that is added to a tuple.
        block = Block(*blocks[0])
        products, weights = block.weights * block.grads, block.weights
        for chunk in tl.static_range(1, CHUNKS):
            block = Block(*blocks[chunk])
            products = tl.fma(block.weights, block.grads, products)
            weights += block.weights
        mean_grad = weighted_mean(products, weights, output.pointer.dtype.element_ty)

        new_sums: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            gradient = store_gradients(
                Block(*blocks[chunk]),
                mean_grad,
                grad_input,
                grad_logits,
                scale,
                tile,
                step,
                chunk * BLOCK_COLUMNS,
                chunk == CHUNKS - 1,
            )
            new_sums += (sums[chunk] + gradient,)
            if row_sums is not None:
                store_row_sum(row_sums, gradient, tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1)
        sums = new_sums

    if walk_sums is not None:
        for chunk in tl.static_range(CHUNKS):
            store(walk_sums, sums[chunk], tile, walk, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1)
