"""Grids and launches of the decoding kernels."""

import torch
from torch import Tensor

from .._common.attention.views import ceil_div, make_spec, padded_width, view
from .._common.device import device_info, on_device
from . import tuning
from .kernels.schedule import COHORT
from .kernels.split import STATISTICS, combine_kernel, split_kernel

_MOST_ROWS = 16
"""Query heads in one program. A larger group takes several programs, which share their keys through L2."""
_COMBINE_SPLITS = 64
_COMBINE_FEATURES = 64


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    scale: float,
    window_size: int | None,
) -> Tensor:
    batch, _, heads, key_size = q.shape
    _, capacity, key_heads, value_size = v.shape
    out = q.new_empty((batch, 1, heads, value_size))
    if out.numel() == 0 or capacity == 0:
        return out.zero_()
    device = device_info(q.device)
    tiles = tuning.select_tiles(device, q.dtype, padded_width(max(key_size, value_size)))
    group = heads // key_heads
    rows = min(1 << (group - 1).bit_length(), _MOST_ROWS)
    head_blocks = key_heads * ceil_div(group, rows)
    window = capacity if window_size is None else min(window_size, capacity)

    cohorts, cohort_size = ceil_div(batch, COHORT.value), min(batch, COHORT.value)
    spare_slots = ceil_div(device.multiprocessors * tiles.programs_per_multiprocessor, head_blocks)
    slots = min(spare_slots + cohort_size, cohort_size * ceil_div(window, tiles.shortest_split))

    q_rows = q.transpose(1, 2)
    spec = make_spec(rows, tiles.keys, k, v, q_rows)
    shared_arguments = (
        q.new_empty((cohorts, heads, slots, spec.value_width), dtype=torch.float32),
        q.new_empty((cohorts, heads, slots, STATISTICS.value), dtype=torch.float32),
        (cache_seqlens, cache_seqlens.stride(0)),
        None if seq_start is None else (seq_start, seq_start.stride(0)),
        *(batch, capacity, window, spare_slots, tiles.shortest_split, slots, heads),
    )
    features = min(spec.value_width, _COMBINE_FEATURES)
    with on_device(q.device):
        split_kernel[(cohorts * slots * head_blocks,)](
            *map(view, (q_rows, k, v)),
            (g, g.stride()),
            *shared_arguments,
            group,
            scale,
            spec,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,
        )
        combine_kernel[(batch * heads, ceil_div(value_size, features))](
            out, *shared_arguments, value_size, spec.value_width, _COMBINE_SPLITS, features, enable_fp_fusion=True
        )
    return out
