"""Tile tables of the top-k, which `benchmarks/tune_topk.py` sweeps."""

from typing import NamedTuple, TypeAlias

from .._common.device import DeviceInfo
from .._common.sizes import ceil_div


class Tiles(NamedTuple):
    columns: int
    """The scores that one program holds in registers. At least 32 per thread."""
    warps: int
    halvings: int
    """A short row takes a tile of half the size, or half of that, this many times. Each adds compile time."""
    guesses: int
    """The probes that a search may spend on guesses before it bisects."""


class Filter(NamedTuple):
    segments: int
    """The programs that filter a row, at most 32. With 1, the program that searches a row filters it too."""
    block: int
    """The scores that a filter takes at once. At least 512 per warp."""
    filter_warps: int
    """Unused with one segment."""
    samples: int
    sample_run: int
    """Samples are taken this many in a row. That is cheaper, but less reliable where neighbouring scores are alike."""
    capacity: int
    """The candidates that a search holds in registers. At least twice k, and at most 16384."""
    warps: int
    resident: int = 1
    """The searches that a multiprocessor's registers must hold. With one segment, just these take the rows in turn."""
    margin: float = 4.0
    """The standard deviations by which the bound errs low. Too few candidates cost a search of the whole row."""


Row: TypeAlias = Tiles | Filter | None
"""`None` stands for the streamed kernel."""

TINY = Tiles(columns=1024, warps=1, halvings=0, guesses=10)
SMALL = Tiles(columns=4096, warps=4, halvings=0, guesses=10)
MEDIUM = Tiles(columns=8192, warps=4, halvings=1, guesses=10)
LARGE = Tiles(columns=16384, warps=8, halvings=1, guesses=10)
LARGEST = Tiles(columns=32768, warps=16, halvings=0, guesses=10)
MANY_ROWS = Filter(
    segments=1, block=2048, filter_warps=4, samples=2048, sample_run=4, capacity=4096, warps=4, resident=4
)
FEW_ROWS = Filter(segments=32, block=2048, filter_warps=4, samples=2048, sample_run=2, capacity=4096, warps=8)
_MOST_CAPACITY = 16384


def select_row(device: DeviceInfo, rows: int, width: int, k: int) -> Row:
    if width <= LARGE.columns:
        return next(row for row in (TINY, SMALL, MEDIUM, LARGE) if width <= row.columns)
    if 2 * k <= _MOST_CAPACITY:
        return _filter(device, rows, width, k)
    return LARGEST if width <= LARGEST.columns else None


def select_typical_filter(segments: int) -> Filter:
    """The row that `_filter` adapts."""
    return FEW_ROWS if segments > 1 else MANY_ROWS


def _filter(device: DeviceInfo, rows: int, width: int, k: int) -> Filter:
    segments = min(2 * device.multiprocessors // rows, ceil_div(width, 2 * FEW_ROWS.block), FEW_ROWS.segments)
    row = select_typical_filter(segments)._replace(segments=max(segments, 1))
    # A longer row needs more samples for as tight a bound, and then more room for a looser one.
    tight = row._replace(block=4096, filter_warps=8, samples=4096) if segments > 1 else row._replace(samples=4096)
    roomy = tight._replace(block=4096 if segments > 1 else 8192, capacity=8192, warps=8, resident=1)
    if 2 * k > roomy.capacity:
        return roomy._replace(block=8192, filter_warps=16, capacity=_MOST_CAPACITY, warps=16)
    for choice in (row, tight, roomy):
        # On average, half of a segment's last step of 128 is empty.
        if max(2 * k, most_candidates(choice, width, k, 2) + 64 * segments) <= choice.capacity:
            return choice
    return roomy._replace(samples=8192, sample_run=4)


def most_candidates(row: Filter, width: int, k: int, deviations: float) -> int:
    """What passes a bound that errs low by so many more standard deviations than it means to."""
    wanted = ((k * row.samples / width) ** 0.5 + row.margin / 2) ** 2
    return int(((wanted * 9 / 8) ** 0.5 + deviations / 2) ** 2 * width / row.samples)
