"""The launches of decoding."""

from torch import Tensor

from .._common.attention.config import describe, make_config
from .._common.attention.launch import empty_partials, view
from .._common.attention.logits import LogitOptions
from .._common.attention.tiles import View
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from . import tuning
from .kernels.combine import combine_kernel
from .kernels.decode import decode_kernel
from .kernels.schedule import BLOCK_REQUESTS, Positions
from .ops import Options

_MOST_ROWS = 16
"""Query heads in one program. A larger group takes several programs, which share their keys through L2."""
_COMBINE_SPLITS = 64
_COMBINE_FEATURES = 64


def decode(
    recorder: Recorder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    cache_seqlens: Tensor,
    seq_start: Tensor | None,
    out: Tensor,
    options: Options,
) -> None:
    check_interpreter("forgetting_attn_decode", q.dtype)
    if out.numel() == 0 or k.shape[1] == 0:
        recorder.run(Tensor.zero_, out)
        return
    problem = describe(recorder.device, q, k, v)
    batch, heads, group, capacity = problem.batch, problem.heads, problem.group, problem.keys
    tiles = tuning.select_tiles(problem.device, q.dtype, problem.width)
    rows = min(next_power_of_two(group), _MOST_ROWS)
    head_blocks = heads // group * ceil_div(group, rows)
    window = min(options.window_size or capacity, capacity)

    request_blocks, block_requests = ceil_div(batch, BLOCK_REQUESTS.value), min(batch, BLOCK_REQUESTS.value)
    spare_slots = ceil_div(problem.device.multiprocessors * tiles.programs_per_multiprocessor, head_blocks)
    slots = min(spare_slots + block_requests, block_requests * ceil_div(window, tiles.shortest_split))

    q_rows = q.transpose(1, 2)
    config = make_config(problem, rows, tiles.block_keys, q_rows, k, v)
    entries, width = request_blocks * heads * slots, config.value_width
    shared_arguments = (
        empty_partials(recorder, entries, width),
        *[None if x is None else Positions(x, x.stride(0)) for x in (cache_seqlens, seq_start)],
        *(batch, capacity, window, spare_slots, tiles.shortest_split, slots, heads),
    )
    recorder.launch(
        decode_kernel,
        request_blocks * slots * head_blocks,
        *map(view, (q_rows, k, v)),
        View(g, g.stride(0), g.stride(1), g.stride(2), 0),
        *(*shared_arguments, group, LogitOptions(float(options.scale)), config),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        enable_fp_fusion=True,
    )
    features = min(width, _COMBINE_FEATURES)
    grid, sizes = (batch * heads, ceil_div(problem.value_size, features)), (problem.value_size, width)
    recorder.launch(
        combine_kernel, grid, out, *shared_arguments, *sizes, _COMBINE_SPLITS, features, enable_fp_fusion=True
    )
