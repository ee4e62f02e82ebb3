"""The gradients of an RMSNorm followed by a rotation, for one of q and k.

With g the adjoint rotation of the incoming gradient, r = rsqrt(mean(x^2) + eps) and n = r x:

    grad_weight = sum over heads and tokens of g n
    grad_x      = r (g weight - n mean(g weight n))

One program owns every `num_programs`-th tile of heads, and writes its own share of `grad_weight`. There are no atomics.
"""

import triton
import triton.language as tl

from ..._rotate.kernels.pairs import head_offsets, load_pairs, load_rest, load_table, store_pairs, store_rest, turn


@triton.jit(do_not_specialize=["tokens", "length", "tiles"])
def norm_backward_kernel(
    x: tl.tensor,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    weight: tl.tensor,
    weight_shares: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    x_strides: tl.tuple,
    grad_out_strides: tl.tuple,
    grad_x_strides: tl.tuple,
    weight_stride: tl.tensor,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    eps: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    tl.static_assert(CONFIG.adjoint and not CONFIG.round_products, "the gradient is turned back, in float32")
    tl.static_assert(CONFIG.has_rest or 2 * CONFIG.pairs == CONFIG.head_size, "the norm reads the whole head")
    ROWS: tl.constexpr = CONFIG.block_tokens * CONFIG.block_heads
    one_row = tl.full((1, 1), 0, tl.int64)
    weight_a, weight_b = load_pairs(weight + one_row, weight_stride, one_row == 0, CONFIG)
    share_a = tl.full((ROWS, CONFIG.block_pairs), 0.0, tl.float32)
    share_b = tl.full((ROWS, CONFIG.block_pairs), 0.0, tl.float32)
    if CONFIG.has_rest:
        weight_rest = load_rest(weight + one_row, weight_stride, one_row == 0, CONFIG).to(tl.float32)
        share_rest = tl.full((ROWS, CONFIG.block_rest), 0.0, tl.float32)

    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        token = row // CONFIG.q_heads
        batch = token // length
        position, head, live = token - batch * length, row - token * CONFIG.q_heads, token < tokens
        source = x + head_offsets(x_strides, batch, position, head, CONFIG)
        incoming = grad_out + head_offsets(grad_out_strides, batch, position, head, CONFIG)
        target = grad_x + head_offsets(grad_x_strides, batch, position, head, CONFIG)

        a, b = load_pairs(source, x_strides.feature, live, CONFIG)
        grad_a, grad_b = load_pairs(incoming, grad_out_strides.feature, live, CONFIG)
        if CONFIG.has_rest:
            rest = load_rest(source, x_strides.feature, live, CONFIG).to(tl.float32)
            grad_rest = load_rest(incoming, grad_out_strides.feature, live, CONFIG).to(tl.float32)
        cosines = load_table(cos, cos_strides, batch, position, live, CONFIG)
        sines = load_table(sin, sin_strides, batch, position, live, CONFIG)
        grad_a, grad_b = turn(grad_a, grad_b, cosines, sines, tl.float32, CONFIG)

        # The two sums over a head.
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        along_x = tl.sum(grad_a * a * weight_a + grad_b * b * weight_b, 1, keep_dims=True)
        if CONFIG.has_rest:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
            along_x += tl.sum(grad_rest * rest * weight_rest, 1, keep_dims=True)
        # With an eps of 0, a row past the end would put NaN into the weight's gradient.
        scale = tl.where(live, tl.rsqrt(squares * (1.0 / CONFIG.head_size) + tl.cast(eps, tl.float32)), 0.0)
        along_x = along_x * scale * scale * (1.0 / CONFIG.head_size)

        share_a += grad_a * a * scale
        share_b += grad_b * b * scale
        new_a, new_b = (grad_a * weight_a - a * along_x) * scale, (grad_b * weight_b - b * along_x) * scale
        store_pairs(target, grad_x_strides.feature, new_a, new_b, live, CONFIG)
        if CONFIG.has_rest:
            share_rest += grad_rest * rest * scale
            store_rest(target, grad_x_strides.feature, (grad_rest * weight_rest - rest * along_x) * scale, live, CONFIG)

    share = weight_shares + tl.program_id(0) * CONFIG.head_size + one_row
    store_pairs(share, 1, tl.sum(share_a, 0, keep_dims=True), tl.sum(share_b, 0, keep_dims=True), one_row == 0, CONFIG)
    if CONFIG.has_rest:
        store_rest(share, 1, tl.sum(share_rest, 0, keep_dims=True), one_row == 0, CONFIG)
