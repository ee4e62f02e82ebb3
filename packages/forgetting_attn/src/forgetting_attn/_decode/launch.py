"""The launches of decoding."""

import math
from typing import Any

from torch import Tensor

from .._common.attention.decode.launch import MOST_KEYS, as_pool, gate_view, launch_decode
from .._common.attention.decode.reference import capacity
from .._common.attention.decode.step import Step
from .._common.attention.early_start import launch_early
from .._common.attention.logits import LogitOptions
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import next_power_of_two
from .kernels.count_forgotten import count_forgotten_kernel
from .ops import ForgettingOptions

_GATES_PER_STEP = 4096
_WARPS = 16
_MOST_HEADS_PER_STEP = 8


def decode(recorder: Recorder, *arguments: Any) -> None:
    """Takes the fields of `Step`, the output and the options."""
    *tensors, out, options = arguments
    check_interpreter("forgetting_attn_decode", out.dtype)
    launch_decode(recorder, Step(*tensors), out, None, options.window_size, LogitOptions(float(options.scale)))


def count_forgotten(
    recorder: Recorder,
    g_cache: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    block_table: Tensor | None,
    counts: Tensor,
    options: ForgettingOptions,
) -> None:
    if counts.numel() == 0:
        return
    group = g_cache.shape[2] // options.key_heads
    block_heads = min(next_power_of_two(max(group, 1)), _MOST_HEADS_PER_STEP)
    limit = (math.log(options.prune_tol) if options.prune_tol > 0 else -math.inf) - 2 * options.logit_bound
    launch_early(
        *(recorder, count_forgotten_kernel, counts.numel(), gate_view(g_cache), counts),
        *[x if x is None else recorder.contiguous(x) for x in (cache_seqlens, seq_start)],
        options.key_heads if seq_start is not None and seq_start.ndim == 2 else 1,
        *(min(capacity(g_cache, block_table), MOST_KEYS), options.key_heads, group, float(limit)),
        *(*as_pool(recorder, g_cache, block_table), block_heads, _GATES_PER_STEP // block_heads),
        num_warps=_WARPS,
        enable_fp_fusion=True,
    )
