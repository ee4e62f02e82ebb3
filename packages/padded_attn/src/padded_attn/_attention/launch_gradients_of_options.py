"""The launches that give the sinks and the bias their gradients, once the queries' `row_data` is there."""

import torch
from torch import Tensor

from .._common.attention.config import make_config
from .._common.attention.early_start import launch_early
from .._common.attention.launch import view
from .._common.attention.work import MOST_ROUNDS
from .._common.sizes import ceil_div
from . import tuning
from .kernels.grad_bias import grad_bias_kernel
from .kernels.grad_sinks import grad_sinks_kernel
from .launch_pass import Pass


def launch_grad_sinks(this_pass: Pass, row_data: Tensor, grad_sinks: Tensor) -> None:
    recorder, problem = this_pass.recorder, this_pass.problem
    arguments = (this_pass.logit_options.sinks, grad_sinks, row_data, row_data.shape[2], problem.batch)
    launch_early(recorder, grad_sinks_kernel, problem.heads, *arguments, num_warps=8, enable_fp_fusion=False)


def launch_grad_bias(this_pass: Pass, tensors: tuple[Tensor, ...], row_data: Tensor, grad_bias: Tensor) -> None:
    """`tensors` are q, grad_out, k and v."""
    recorder, problem = this_pass.recorder, this_pass.problem
    row, grad_bias = tuning.select_grad_bias(problem), grad_bias[(None,) * (4 - grad_bias.ndim)]
    batch, heads, rows, columns = grad_bias.shape
    jobs = batch * heads * ceil_div(rows, row.block_queries) * ceil_div(columns, row.block_keys)
    tiles = ceil_div(problem.queries, row.block_queries) * ceil_div(problem.keys, row.block_keys)
    members = problem.batch * problem.heads * tiles // jobs
    splits = max(min(MOST_ROUNDS * problem.device.multiprocessors // jobs, members), 1)
    sums = grad_bias if splits == 1 else recorder.empty((splits, *grad_bias.shape), torch.float32)
    launch_early(
        recorder,
        grad_bias_kernel,
        jobs * splits,
        *(*map(view, tensors), sums, batch, heads, members, splits, row_data, row_data.shape[2]),
        **this_pass.common_arguments(),
        SUM_QUERIES=rows < problem.queries,
        SUM_KEYS=columns < problem.keys,
        CONFIG=make_config(problem, row.block_queries, row.block_keys, *tensors),
        num_warps=row.warps,
        num_stages=1,
        enable_fp_fusion=True,
    )
    if splits > 1:
        recorder.run(_sum_into, grad_bias, sums)


def _sum_into(result: Tensor, sums: Tensor) -> None:
    result.copy_(sums.sum(0))
