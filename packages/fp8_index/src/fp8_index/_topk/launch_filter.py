"""The scratch memory and the launches of `kernels/filtered_topk.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.attention.early_start import launch_early
from .._common.device import DeviceInfo
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, round_up
from .kernels.candidates import STEP
from .kernels.filtered_topk import MOST_SEGMENTS, filter_kernel, select_kernel
from .tuning import Filter, most_candidates

_FILTERED_AT_ONCE = 8192
"""The scores whose filters fit a multiprocessor's registers without spills."""
_REGISTERS = 65536
"""Of a multiprocessor."""
_ROOM_DEVIATIONS = 8
"""Generous, because a segment that overflows costs a search of the whole row."""


def count_rows(device: DeviceInfo, row: Filter, width: int, k: int, row_bytes: int, workspace_bytes: int) -> int:
    """How many rows of scores fit the workspace beside their scratch memory."""
    scratch_bytes = 8 * _candidates_per_row(row, width, k) + 4 * row.segments
    rows = workspace_bytes // (row_bytes + scratch_bytes)
    searches = _count_searches(device, row, rows)
    return (workspace_bytes - searches * scratch_bytes) // row_bytes if searches < rows else rows


def launcher(recorder: Recorder, row: Filter, rows: int, width: int, k: int) -> Callable[..., None]:
    assert 2 * k <= row.capacity, "a later tile must have room beside the winners so far"
    assert row.segments <= MOST_SEGMENTS.value
    device, searches = recorder.device, _count_searches(recorder.device, row, rows)
    candidates = recorder.empty((searches, _candidates_per_row(row, width, k)), torch.int64)
    tallies = recorder.empty((searches, row.segments), torch.int32) if row.segments > 1 else None
    scratch = (candidates, tallies, row.segments, _room(row, width, k) // STEP.value, row.margin)
    sizes = {"BLOCK": row.block, "SAMPLES": row.samples, "SAMPLE_RUN": row.sample_run, "CAPACITY": row.capacity}

    def launch(arguments: tuple[Any, ...], out: Tensor, run: int) -> None:
        start: Callable[..., None] = partial(launch_early, recorder, **sizes, RUN=run, enable_fp_fusion=True)
        if tallies is not None:
            warps = _warps(device, row.filter_warps, max(_FILTERED_AT_ONCE // row.block, 1))
            start(filter_kernel, len(out) * row.segments, *arguments, *scratch, **warps)
        warps = _warps(device, row.warps, row.resident)
        start(select_kernel, min(len(out), searches), *arguments, *scratch, out, *out.stride(), len(out), **warps)

    return launch


def _count_searches(device: DeviceInfo, row: Filter, rows: int) -> int:
    """Programs that take rows in turn use the same scratch memory for each."""
    return min(rows, row.resident * device.multiprocessors) if row.segments == 1 else rows


def _warps(device: DeviceInfo, warps: int, resident: int) -> dict[str, int]:
    """Launch options. Left alone, the compiler takes so many registers that fewer programs are resident."""
    limit = {"maxnreg": min(_REGISTERS // (32 * warps * resident) // 8 * 8, 255)} if device.vendor == "nvidia" else {}
    return {"WARPS": warps, "num_warps": warps, **limit}


def _room(row: Filter, width: int, k: int) -> int:
    """The candidates that a segment can hold. All of a row's may lie in one."""
    stretch = round_up(ceil_div(width, row.segments), row.block)
    return min(stretch, round_up(max(most_candidates(row, width, k, _ROOM_DEVIATIONS), row.capacity), STEP.value))


def _candidates_per_row(row: Filter, width: int, k: int) -> int:
    return row.segments * _room(row, width, k) + round_up(k, STEP.value)
