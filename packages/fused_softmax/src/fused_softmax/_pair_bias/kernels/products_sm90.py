"""The arithmetic that the Hopper kernels share. Resident tokens lie on the rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ..._common.layouts import result_layout
from .stages_sm90 import TILE
from .tiles import HIDDEN, form_logits


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([TILE, COLUMNS], gl.float32, result_layout(COLUMNS))


@gluon.jit
def as_operand(tile: gl.tensor, RESULT_COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, result_layout(RESULT_COLUMNS), 2))


@gluon.jit
def start_products(resident: gl.tensor, streamed: gl.shared_memory_descriptor) -> gl.tensor:
    """Each resident token times each streamed one."""
    COLUMNS: gl.constexpr = streamed.shape[0]
    left, right = as_operand(resident, COLUMNS), streamed.permute((1, 0))
    return warpgroup_mma(left, right, zeros(COLUMNS), use_acc=False, is_async=True)


@gluon.jit
def start_adding(total: gl.tensor, factors: gl.tensor, streamed: gl.shared_memory_descriptor) -> gl.tuple:
    """The pending total, and the operand, which must keep its registers until that has been awaited."""
    left = as_operand(factors.to(streamed.dtype), streamed.shape[1])
    return warpgroup_mma(left, streamed, total, is_async=True), left


@gluon.jit
def masked_logits(
    scores: gl.tensor, scale: gl.tensor, bias: gl.tensor, mask: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    """HIDDEN for a hidden key, even if its bias is NaN."""
    logits = form_logits(scores, scale, bias, mask, CONFIG)
    if CONFIG.additive:
        logits = gl.where(mask != HIDDEN, logits, HIDDEN)
    else:
        logits = gl.minimum(logits, mask)  # It passes over NaN. A real key's becomes inf, and so NaN again later.
    return logits
