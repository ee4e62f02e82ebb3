"""Turns a call's options into what the tile tables and the kernels take. q, k and v are `[B, S, H, D]` here."""

import torch
import triton.language as tl
from torch import Tensor

from .._common.attention.config import RESIDENT_TOKENS, Problem, describe
from .._common.attention.logits import LogitOptions, Softcap
from .._common.attention.pairs import Bias, Dropout
from .._common.interpreter import is_interpreted
from .._common.recorder import Recorder
from . import dropout
from .inputs import Inputs, Options


def offset_and_window(queries: int, keys: int, options: Options) -> tuple[int, int | None]:
    """For `kernels/pattern.py`. A left side that hides nothing is no window."""
    # Without a limit, even a whole tile past the last key must be in order.
    no_limit = queries + RESIDENT_TOKENS
    right = 0 if options.causal else no_limit if options.right is None else min(options.right, no_limit)
    return (
        keys - queries + right,
        None if options.left is None or options.left >= keys - 1 else options.left + right + 1,
    )


def describe_call(recorder: Recorder, inputs: Inputs, options: Options, *others: Tensor) -> Problem:
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    causal_offset, window = offset_and_window(queries, keys, options)
    # For the estimates of work, a short right side is as good as a causal limit.
    causal = options.causal or causal_offset < keys - queries / 2
    return describe(recorder.device, *inputs[:3], *others, causal=causal)._replace(
        window=window,
        segmented=inputs.segment_ids is not None or inputs.cu_seqlens_q is not None,
        softcap=options.softcap is not None,
        bias=inputs.bias is not None,
        dropout=inputs.noise is not None,
    )


def scale_cap_and_sinks(
    recorder: Recorder, dtype: torch.dtype, scale: float, softcap: float | None, sinks: Tensor | None
) -> LogitOptions:
    result = LogitOptions(float(scale), sinks=None if sinks is None else recorder.contiguous(sinks))
    if softcap is None:
        return result
    approximate = dtype != torch.float32 and recorder.device.has_tanh and not is_interpreted()
    cap = Softcap(float(softcap), float(scale) / softcap)
    return result._replace(softcap=cap, approximate_tanh=tl.constexpr(approximate))


def logit_options(recorder: Recorder, problem: Problem, inputs: Inputs, options: Options) -> LogitOptions:
    result = scale_cap_and_sinks(recorder, problem.dtype, options.scale, options.softcap, inputs.sinks)
    if inputs.bias is not None:
        bias = inputs.bias.expand(problem.batch, problem.heads, problem.queries, problem.keys)
        strides = [stride * (size > 1) for size, stride in zip(bias.shape, bias.stride(), strict=True)]
        result = result._replace(bias=Bias._make((bias, *strides, problem.queries, problem.keys)))
    if inputs.noise is not None:
        of_head, of_keys = dropout.noise_lengths(problem.queries, problem.keys)
        layout = (of_keys + problem.heads * of_head, of_keys, of_head)
        rule = dropout.threshold(options.dropout_p), dropout.rescale(options.dropout_p)
        result = result._replace(dropout=Dropout(recorder.contiguous(inputs.noise), *layout, *rule))
    return result
