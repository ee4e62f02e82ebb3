"""grad_logits = output * (grad_output - sum(output * grad_output)) at visible positions, and 0 at hidden ones.

The input's gradient is `scale * grad_logits`. Programs own the same rows as in the forward pass. `backward_kernel`
also sums `grad_logits` over its walk, in a fixed order, for the biases that the steps share. Any target may be `None`.
"""

import triton
import triton.language as tl

from .tiles import finish_issuing_loads, load, locate, store, visibility


@triton.jit
def _load_block(
    output: tl.tuple,
    grad_output: tl.tuple,
    mask: tl.tuple | None,
    tile: tl.tuple,
    step: tl.tensor,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    weights = load(output, tile, step, start, RAGGED).to(tl.float32)
    grads = load(grad_output, tile, step, start, RAGGED).to(tl.float32)
    visible = visibility(mask, tile, step, start, RAGGED)
    # A loss such as log(output) sends infinite gradients to the hidden positions.
    return weights, tl.where(visible, grads, 0.0), visible


@triton.jit
def _store_gradients(
    block: tl.tuple,
    mean_grad: tl.tensor,
    grad_input: tl.tuple | None,
    grad_logits: tl.tuple | None,
    scale: tl.tensor | None,
    tile: tl.tuple,
    step: tl.tensor,
    start: tl.tensor,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Also returns the logits' gradient."""
    weights, grads, visible = block
    gradient = tl.where(visible, weights * (grads - mean_grad), 0.0)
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
    scale: tl.tensor | None,
    extents: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, _width, walk, first_step, end_step = locate(extents, BLOCK_ROWS, BLOCK_COLUMNS, VECTOR)
    sums: tl.tuple = ()
    for _chunk in tl.static_range(CHUNKS):
        sums += (tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32),)

    for step in tl.range(first_step, end_step, num_stages=STAGES):
        blocks: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            blocks += (_load_block(output, grad_output, mask, tile, step, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1),)
        finish_issuing_loads()
        products = blocks[0][0] * blocks[0][1]
        for chunk in tl.static_range(1, CHUNKS):
            products = tl.fma(blocks[chunk][0], blocks[chunk][1], products)
        mean_grad = tl.sum(products, 1, keep_dims=True)

        new_sums: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            gradient = _store_gradients(
                blocks[chunk],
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
        sums = new_sums

    if walk_sums is not None:
        for chunk in tl.static_range(CHUNKS):
            store(walk_sums, sums[chunk], tile, walk, chunk * BLOCK_COLUMNS, chunk == CHUNKS - 1)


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
) -> None:
    tile, width, _walk, _first_step, _end_step = locate(extents, 1, BLOCK_COLUMNS, VECTOR)
    products = tl.zeros((1, BLOCK_COLUMNS), tl.float32)
    for start in range(0, width, BLOCK_COLUMNS):
        weights, grads, _visible = _load_block(output, grad_output, mask, tile, 0, start, True)
        products = tl.fma(weights, grads, products)
    mean_grad = tl.sum(products, 1, keep_dims=True)
    for start in range(0, width, BLOCK_COLUMNS):
        block = _load_block(output, grad_output, mask, tile, 0, start, True)
        _store_gradients(block, mean_grad, grad_input, grad_logits, scale, tile, 0, start, True)
