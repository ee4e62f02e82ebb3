"""Grids and launches. The forward pass is the rotation's kernel, given weights."""

import math

import torch
from torch import Tensor

from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from .._rotate import layout
from .._rotate.checks import as_batched
from .._rotate.launch import Config, Norm, rotate, tile_rows, with_keys
from .._rotate.ops import Options as RotationOptions
from . import tuning
from .kernels.norm_backward import norm_backward_kernel
from .ops import Options


def forward(
    recorder: Recorder,
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_out: Tensor,
    k_out: Tensor | None,
    options: Options,
) -> None:
    check_interpreter("rms_norm_rotary", q.dtype, has_loops=False)
    cos, sin = (layout.merged_table(recorder, as_batched(table, q), q) for table in (cos, sin))
    states = [layout.merged(recorder, x) for x in with_keys(q, k, q_out, k_out)]
    rotation = RotationOptions(options.interleaved, per_pair=options.tables_per_pair, round_once=True)
    norm = Norm(q_weight, q_weight if k_weight is None else k_weight, options.eps, tuning.select_tiles(recorder.device))
    rotate(recorder, states, cos, sin, None, rotation, norm)


def norm_backward(
    recorder: Recorder,
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    options: Options,
) -> None:
    check_interpreter("rms_norm_rotary")
    if x.numel() == 0:
        recorder.run(Tensor.zero_, grad_weight)
        return
    cos, sin = (layout.merged_table(recorder, as_batched(table, x), x) for table in (cos, sin))
    states = [layout.merged(recorder, each) for each in (x, grad_out, grad_x)]
    length, heads, head_size = x.shape[-3:]
    tokens = math.prod(x.shape[:-2])
    pairs = cos.shape[-1] if options.tables_per_pair else cos.shape[-1] // 2
    strides = [layout.head_strides(each) for each in states]
    table_strides = [layout.TableStrides(*layout.broadcast_strides(table)) for table in (cos, sin)]

    tiles = tuning.select_backward(recorder.device)
    config = Config(
        q_heads=heads,
        k_heads=0,
        head_size=head_size,
        pairs=pairs,
        interleaved=options.interleaved,
        per_pair=options.tables_per_pair,
        round_products=False,
        adjoint=True,
        has_rest=2 * pairs < head_size,
        alignment=layout.alignment(*strides),
        table_alignment=layout.alignment(*table_strides),
        block_tokens=1,
        block_heads=tile_rows(tiles.tile_bytes, head_size, x),
        block_pairs=next_power_of_two(pairs),
        block_rest=next_power_of_two(head_size - 2 * pairs),
    )
    tile_count = ceil_div(tokens * heads, config.block_heads)
    programs = min(tile_count, recorder.device.multiprocessors * tiles.programs_per_multiprocessor)
    shares = recorder.empty((programs, head_size), torch.float32)
    recorder.launch(
        norm_backward_kernel,
        programs,
        *(*states, weight, shares, cos, sin, *strides, weight.stride(0), *table_strides),
        *(tokens, length, tile_count, float(options.eps), config),
        num_warps=tiles.warps,
        enable_fp_fusion=True,
    )
    recorder.run(_sum_shares, shares, grad_weight)


def _sum_shares(shares: Tensor, total: Tensor) -> None:
    if total.dtype == shares.dtype:
        torch.sum(shares, 0, out=total)
    else:  # Given a narrower `out`, PyTorch would round the shares before it adds them.
        total.copy_(shares.sum(0))
