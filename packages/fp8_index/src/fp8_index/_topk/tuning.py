"""Tile tables of the top-k, which `benchmarks/tune_topk.py` sweeps."""

from typing import NamedTuple

from .._common.device import DeviceInfo
from .._common.sizes import ceil_div


class Tiles(NamedTuple):
    columns: int
    """The scores that one program holds in registers. At least 32 per thread."""
    warps: int
    halvings: int
    """A short chunk takes a tile of half the size, or half of that, this many times. Each adds compile time."""
    guesses: int
    """The probes that a search may spend on guesses before it bisects."""
    lookahead: int
    """Prefetch the chunk of the program that starts this many per multiprocessor later. 0 for none. Hopper only."""


TINY = Tiles(columns=1024, warps=1, halvings=0, guesses=10, lookahead=0)
SMALL = Tiles(columns=4096, warps=4, halvings=0, guesses=10, lookahead=0)
MEDIUM = Tiles(columns=8192, warps=4, halvings=1, guesses=10, lookahead=0)
LARGE = Tiles(columns=16384, warps=8, halvings=1, guesses=10, lookahead=0)
# Half of a multiprocessor's registers hold scores.
LARGEST = Tiles(columns=32768, warps=16, halvings=2, guesses=10, lookahead=1)


def select_first_round(device: DeviceInfo, rows: int, width: int, k: int) -> Tiles:
    """The chunks of the first round, and of every other that needs more than one per row."""
    if width <= LARGEST.columns:
        return select_last_round(width)
    # With multiprocessors to spare, smaller chunks finish sooner, as long as one more round ends it.
    chunks = ceil_div(width, LARGE.columns)
    spare = rows * chunks <= device.multiprocessors
    return LARGE if spare and chunks * k <= LARGE.columns and 4 * k <= LARGE.columns else LARGEST


def select_last_round(width: int) -> Tiles:
    """A chunk that holds `width` scores if there is one, and otherwise the largest."""
    return next((row for row in (TINY, SMALL, MEDIUM, LARGE) if width <= row.columns), LARGEST)
