"""The launch that precedes the backward kernels of a call whose gradients cancel."""

import torch
from torch import Tensor

from .._common.attention.config import Problem, make_config
from .._common.attention.early_start import launch_early
from .._common.attention.launch import view
from .._common.cancellation import needs_corrected_delta
from .._common.sizes import ceil_div
from . import tuning
from .kernels.correct_delta import correct_delta_kernel
from .launch_pass import Pass


def gradients_cancel(problem: Problem, grad_bias: Tensor | None) -> bool:
    """A bias that all keys share is like a single key: its gradient is a whole row's sum, which cancels."""
    shared_bias = grad_bias is not None and grad_bias.shape[-1:].numel() == 1
    return needs_corrected_delta(problem.dtype, 1 if shared_bias else problem.keys, problem.value_size)


def correct_delta(this_pass: Pass, tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None) -> Tensor:
    """`tensors` are q, grad_out, k, v and out. The result takes the place of `grad_lse`."""
    recorder, problem = this_pass.recorder, this_pass.problem
    row, corrected = tuning.select_correct_delta(problem), recorder.empty(lse.shape, torch.float32)
    launch_early(
        recorder,
        correct_delta_kernel,
        problem.batch * problem.heads * ceil_div(problem.queries, row.block_queries),
        *(*map(view, tensors), lse, grad_lse, corrected),
        key_lists=this_pass.key_lists(row.block_keys),
        listed=int(this_pass.workspace is not None),
        **this_pass.common_arguments(),
        CONFIG=make_config(problem, row.block_queries, row.block_keys, *tensors),
        num_warps=row.warps,
        num_stages=row.stages,
        enable_fp_fusion=True,
    )
    return corrected
