"""The launches of decoding."""

from typing import Any

from torch import Tensor

from .._attention.option_arguments import scale_cap_and_sinks
from .._common.attention.decode.launch import launch_decode
from .._common.attention.decode.step import Step
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder


def decode(recorder: Recorder, q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> None:
    """The others are the fields of `Step` after the gates, and then what is named here."""
    *indices, sinks, out, lse, options = others
    check_interpreter("paged_attention", q.dtype)
    window = None if options.left is None else options.left + 1
    logit_options = scale_cap_and_sinks(recorder, q.dtype, options.scale, options.softcap, sinks)
    launch_decode(recorder, Step(q, k_cache, v_cache, None, *indices), out, lse, window, logit_options)
