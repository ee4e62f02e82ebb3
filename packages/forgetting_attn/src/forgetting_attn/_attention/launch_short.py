"""Launches any of the three attention kernels for the short sequences of a crowded row."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from .._common.attention.config import Problem, Tiles, make_config
from .._common.attention.early_start import launch_early
from .._common.attention.launch import view
from .._common.attention.logits import LogitOptions
from .._common.recorder import Recorder
from .._common.sizes import ceil_div
from .kernels.short_backward_dkdv import short_backward_dkdv_kernel
from .kernels.short_backward_dq import short_backward_dq_kernel
from .kernels.short_forward import short_forward_kernel
from .launch_plan import kernel_sizes
from .ops import Options

_KERNELS = {
    "forward": short_forward_kernel,
    "backward_dq": short_backward_dq_kernel,
    "backward_dkdv": short_backward_dkdv_kernel,
}


def launch_short(
    recorder: Recorder,
    name: Literal["forward", "backward_dq", "backward_dkdv"],
    problem: Problem,
    row: Tiles,
    tensors: Sequence[Tensor],
    sums: Tensor,
    plan: Tensor,
    options: Options,
    **arguments: Any,
) -> None:
    """A program takes one tile of one head of the first of `tensors`."""
    sizes = kernel_sizes(problem, plan, options)
    block_resident = row.block_keys if name == "backward_dkdv" else row.block_queries
    launch_early(
        recorder,
        _KERNELS[name],
        ceil_div(problem.keys, block_resident) * tensors[0].shape[2],
        *map(view, tensors),
        **arguments,
        all_sums=sums,
        plan=plan,
        heads=sizes.heads,
        group=sizes.group,
        slots=sizes.slots,
        window=sizes.window,
        logit_options=LogitOptions(float(options.scale)),
        CONFIG=make_config(problem, row.block_queries, row.block_keys, *tensors),
        num_warps=row.warps,
        num_stages=row.stages,
        enable_fp_fusion=name != "forward",  # `softmax.py` says why.
    )
