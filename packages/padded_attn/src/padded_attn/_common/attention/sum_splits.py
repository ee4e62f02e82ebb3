# A copy of shared/src/kernel_shared/copied/attention/sum_splits.py. Edit that file and run `nox -s sync`.
"""Adds up the splits of a backward kernel, in order. One program owns a few rows of each gradient."""

import triton
import triton.language as tl

from .early_start import await_earlier_kernels

BLOCK_ROWS = tl.constexpr(8)


@triton.jit
def _sum_entries(
    entries: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
) -> None:
    rows, features = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    exists = (rows < count) & (features < SIZE)
    total = tl.full([BLOCK_ROWS, WIDTH], 0, tl.float32)
    for first in range(0, splits, 4):
        for step in tl.static_range(4):  # Unrolled, so that the loads overlap.
            offsets = (rows * splits + first + step) * ENTRY_WIDTH + features
            total += tl.load(entries + offsets, exists & (first + step < splits), 0.0)
    tl.store(result + rows * SIZE + features, total, exists)


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits_kernel(
    entries: tl.tensor,
    first: tl.tensor,
    second: tl.tensor | None,
    rows: tl.tensor,
    splits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The results are contiguous: dq alone, or dk and dv, which lie side by side in an entry."""
    ENTRY_WIDTH: tl.constexpr = CONFIG.key_width + (0 if second is None else CONFIG.value_width)
    await_earlier_kernels()
    if tl.program_id(1) == 0:
        _sum_entries(entries, first, rows, splits, CONFIG.key_size, CONFIG.key_width, ENTRY_WIDTH)
    elif second is not None:
        own = entries + CONFIG.key_width
        _sum_entries(own, second, rows, splits, CONFIG.value_size, CONFIG.value_width, ENTRY_WIDTH)
