# A copy of shared/src/kernel_shared/copied/attention/logits.py. Edit that file and run `nox -s sync`.
"""The logits and their derivative, for every attention kernel, portable or not. Logits are in base 2.

A *score* is a bare q.k. An option that changes how scores become logits is a field of `LogitOptions`, and a step here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


class LogitOptions(NamedTuple):
    scale: tl.tensor


@triton.jit
def form_logits(
    scores: tl.tensor, options: LogitOptions, first: tl.tensor | None = None, second: tl.tensor | None = None
) -> tl.tensor:
    """The scaled scores, plus up to two biases that broadcast to them. The first costs no instruction."""
    scale = options.scale * LOG2_E
    if first is None:
        logits = scores * scale
    else:
        logits = tl.fma(scores, scale, first)
    if second is not None:
        logits += second
    return logits


@triton.jit
def logits_gradient(weights: tl.tensor, grad_weights: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """dS = P (dP - delta), where delta is each query's out . grad_out.

    The scores' gradient is `options.scale` times this. The kernels apply that factor once, to dq and dk.
    """
    return weights * (grad_weights - delta)
