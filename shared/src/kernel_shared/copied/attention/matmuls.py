"""The matmuls of the portable kernels. With P the weights and dS the logits' gradient:

dq = scale dS k        dk = scale dS' q        dv = P' grad_out
"""

import triton
import triton.language as tl

from .logits import logits_gradient


@triton.jit
def row_products(left: tl.tensor, right: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Each row of `left` times each row of `right`: the scores, or the weights' gradient."""
    return tl.dot(left, right.T, input_precision=CONFIG.precision)


@triton.jit
def add_product(total: tl.tensor, factors: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.dot(factors.to(tile.dtype), tile, total, input_precision=CONFIG.precision)


@triton.jit
def add_to_dk_and_dv(
    dk: tl.tensor,
    dv: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    grads: tl.tensor,
    delta: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Keys lie on the rows. Also returns dS."""
    dv = add_product(dv, weights, grads, CONFIG)
    grad_logits = logits_gradient(weights, row_products(values, grads, CONFIG), delta[None, :])
    return add_product(dk, grad_logits, queries, CONFIG), dv, grad_logits
