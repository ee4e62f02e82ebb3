# A copy of shared/src/kernel_shared/copied/attention/softmax.py. Edit that file and run `nox -s sync`.
"""The online softmax, and how a row of it ends. All logarithms are to base 2.

Launch its kernels without `enable_fp_fusion` if a logit can be a bare product. Fused into the subtraction of the
maximum, that product would leave its rounding error behind, which for huge logits overflows the exponential.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .logits import LOG2_E
from .pairs import Dropout, Pairs, drop

# Where a running maximum starts: below any logit, but finite, so that a row with nothing in a tile gives no NaN.
NO_LOGIT = tl.constexpr(-3e38)
# A row sum within this factor of 1 leaves 2^47 of float32's range on either side for the values.
SAFE_ROW_SUM = tl.constexpr(2.0**80)


class SoftmaxState(NamedTuple):
    out: tl.tensor
    """The sum of the values, each weighted by 2 ** (logit - row_max)."""
    row_max: tl.tensor
    row_sum: tl.tensor
    """Of those weights."""


class FinishedRows(NamedTuple):
    factor: tl.tensor
    """Turns a state's `out` into the output."""
    lse: tl.tensor
    live: tl.tensor
    """False for a row that is hidden or sees no key. Its output is zero, and the other two fields are meaningless."""


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> SoftmaxState:
    zeros = tl.full([ROWS], 0, tl.float32)
    return SoftmaxState(tl.full([ROWS, WIDTH], 0, tl.float32), zeros + NO_LOGIT, zeros)


@triton.jit
def start_from_sinks(sinks: tl.tensor, heads: tl.tensor, split: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and the sum of a row that has seen only its head's sink. That belongs to its first split."""
    logits = tl.load(sinks + heads).to(tl.float32) * LOG2_E
    absent = (logits < NO_LOGIT) | (split != 0)
    return tl.where(absent, NO_LOGIT, logits), tl.where(absent, 0.0, 1.0)


@triton.jit
def advance_softmax(
    row_max: tl.tensor, logits: tl.tensor, row_bias: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights of `logits + row_bias` along the last axis, the factor for all earlier ones, and the new maximum."""
    AXIS: tl.constexpr = len(logits.shape) - 1
    tile_max = tl.max(logits, AXIS)
    if row_bias is None:
        new_max = tl.maximum(row_max, tile_max)
        shift = new_max
    else:
        new_max = tl.maximum(row_max, tile_max + row_bias)
        # Not `new_max - row_bias`, whose rounding under a huge bias could put an exponent above zero.
        shift = tl.maximum(row_max - row_bias, tile_max)
    return tl.exp2(logits - tl.expand_dims(shift, AXIS)), tl.exp2(row_max - new_max), new_max


@triton.jit
def add_tile(
    state: SoftmaxState,
    logits: tl.tensor,
    values: tl.tensor,
    CONFIG: tl.constexpr,
    row_bias: tl.tensor | None = None,
    dropout: Dropout | None = None,
    pairs: Pairs | None = None,
) -> SoftmaxState:
    """One step of a portable kernel."""
    weights, rescale, row_max = advance_softmax(state.row_max, logits, row_bias)
    kept = weights if dropout is None else drop(weights, dropout, pairs)
    out = tl.dot(kept.to(values.dtype), values, state.out * rescale[:, None], input_precision=CONFIG.precision)
    return SoftmaxState(out, row_max, state.row_sum * rescale + tl.sum(weights, 1))


@triton.jit
def finish_rows(
    row_max: tl.tensor, row_sum: tl.tensor, real: tl.tensor, largest: tl.tensor | None = None
) -> FinishedRows:
    """An optimistic softmax gives each row's `largest` weight, which is then not an exact 1.

    The divisor counts that weight as the matmul saw it, rounded to bf16. Otherwise a key that takes all the weight, as
    an attention sink does, would not give exactly its own value. The backward pass subtracts the two, and the
    difference would swamp the row's gradients.
    """
    divisor = row_sum
    if largest is not None:
        divisor += largest.to(tl.bfloat16).to(tl.float32) - largest
    return FinishedRows(1 / divisor, row_max + tl.log2(row_sum), tl.where(row_sum != 0, real, False))
