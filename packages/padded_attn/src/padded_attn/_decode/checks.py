"""Refusals and their messages."""

from torch import Tensor

from .._attention import inputs
from .._attention.checks import check_options, check_sinks
from .._common.attention.decode.step import Step, check_step
from .ops import Options


def check_decode(step: Step, sinks: Tensor | None, options: Options) -> None:
    check_step(step, options.scale)
    check_sinks(sinks, step.q)
    scale, left, softcap, right, return_lse, _ = options
    check_options(inputs.Options(True, scale, return_lse, left=left, right=right, softcap=softcap))
