# A copy of shared/src/kernel_shared/copied/attention/logits.py. Edit that file and run `nox -s sync`.
"""The logits and their derivative, for every attention kernel, portable or not. Logits are in base 2.

A *score* is a bare q.k. An option that changes how scores become weights is a field of `LogitOptions`. One that is
`None` leaves no trace in the compiled kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .pairs import Bias, Dropout, Pairs, drop, rescale_kept

LOG2_E = tl.constexpr(1.4426950408889634)


class Softcap(NamedTuple):
    cap: tl.tensor
    scale_over_cap: tl.tensor


class LogitOptions(NamedTuple):
    scale: tl.tensor
    softcap: Softcap | None = None
    sinks: tl.tensor | None = None
    """Contiguous, one for each query head."""
    bias: Bias | None = None
    dropout: Dropout | None = None
    approximate_tanh: tl.constexpr = tl.constexpr(False)
    """Whether to use NVIDIA's instruction, which is as accurate as an fp16 number.

    The last field must be a constant. Otherwise, after a loop, Triton 3.6 forgets those in the inner tuples, such as a
    stride of 1.
    """


@triton.jit
def _capped(scores: tl.tensor, softcap: Softcap, APPROXIMATE: tl.constexpr) -> tl.tensor:
    """The tanh, from -1 to 1."""
    x = scores * softcap.scale_over_cap
    if APPROXIMATE:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # Near zero the closed form cancels, and the cap would magnify what is lost.
        square = x * x
        series = x + x * square * (square * (square * (square * (62 / 2835) - 17 / 315) + 2 / 15) - 1 / 3)
        result = tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return result


@triton.jit
def form_logits(
    scores: tl.tensor, options: LogitOptions, first: tl.tensor | None = None, second: tl.tensor | None = None
) -> tl.tensor:
    """The scaled and capped scores, plus up to two biases that broadcast to them. The first costs no instruction."""
    if options.softcap is None:
        scale = options.scale * LOG2_E
    else:
        scores, scale = _capped(scores, options.softcap, options.approximate_tanh), options.softcap.cap * LOG2_E
    if first is None:
        logits = scores * scale
    else:
        logits = tl.fma(scores, scale, first)
    if second is not None:
        logits += second
    return logits


@triton.jit
def pair_logits(
    scores: tl.tensor, options: LogitOptions, bias: tl.tensor, minus_lse: tl.tensor | None = None
) -> tl.tensor:
    """The logits with the caller's `bias`, from `load_bias`. With `minus_lse` they are the weights' logarithms."""
    if options.bias is None:
        logits = form_logits(scores, options, minus_lse)
    else:
        if bias.dtype == tl.int1:
            logits = tl.where(bias, form_logits(scores, options), float("-inf"))
        else:
            logits = form_logits(scores, options, bias.to(tl.float32) * LOG2_E)
        if minus_lse is not None:
            logits += minus_lse
    return logits


@triton.jit
def logits_gradient(weights: tl.tensor, grad_weights: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """dS = P (dP - delta), where delta is each query's out . grad_out.

    The scores' gradient is `options.scale` times this. The kernels apply that factor once, to dq and dk.
    """
    return weights * (grad_weights - delta)


@triton.jit
def through_dropout(grad_kept: tl.tensor, options: LogitOptions, pairs: Pairs) -> tl.tensor:
    """dP, from the gradient of the weights as dropout left them."""
    return rescale_kept(drop(grad_kept, options.dropout, pairs), options.dropout)


@triton.jit
def through_softcap(weights: tl.tensor, scores: tl.tensor, options: LogitOptions) -> tl.tensor:
    """The weights times the cap's slope. With these, `logits_gradient` reaches back past the cap."""
    if options.softcap is not None:
        # The compiler reuses the one from `form_logits`.
        capped = _capped(scores, options.softcap, options.approximate_tanh)
        weights *= 1 - capped * capped
    return weights
