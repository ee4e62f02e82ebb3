"""Tile tables, measured with `benchmarks/tune.py`."""

from typing import NamedTuple

from .._common.device import DeviceInfo


class Tiles(NamedTuple):
    columns: int
    """The most queries x heads in one matmul. A query whose heads exceed this gets a matmul to itself."""
    keys: int
    """The matmul's rows: the keys of one step."""
    warps: int
    stages: int
    """Pipeline depth. Page ids take half of it, so 5 keeps two steps of keys in flight.

    0 chooses `_kernels/stream_sm90.py`, which needs Hopper and 4 warps, and has one step in flight.
    """
    programs_per_multiprocessor: int
    """The work is cut into this many equal shares. Best as a multiple of the programs that fit at once."""
    fewest_steps: int
    """The smallest share, which keeps a small batch from being spread too thin to pay for loading its queries."""
    split_sum: bool
    """Whether the threads that share a score add it up through shared memory, in fewer instructions than shuffles."""
    requests: int
    """How many requests a program reads at once to find its share."""


# Bound by memory: every program is resident from the start.
HOPPER_NARROW = Tiles(64, 64, 4, 5, 4, 4, True, 256)
HOPPER_MEDIUM = Tiles(128, 64, 4, 5, 3, 4, True, 256)
# 256 columns take nearly all of a thread's registers, so two programs fit.
HOPPER_WIDE = Tiles(256, 64, 4, 5, 2, 4, True, 256)
# Shares count the keys that the causal limit hides too, so they are uneven, and two rounds of them even out.
HOPPER_PREFILL = Tiles(256, 64, 4, 5, 4, 8, True, 256)
# The keys of a prefill come from L2, so one step in flight is enough. Decoding is faster with the rows above.
HOPPER_DIRECT_PREFILL = Tiles(256, 64, 4, 0, 8, 8, True, 128)
# Fits 101,376 bytes of shared memory at 128 heads of 256, widened to float16.
PORTABLE = Tiles(64, 32, 4, 3, 8, 4, False, 64)

_PREFILL_COLUMNS = 2048


def select_tiles(device: DeviceInfo, columns: int, can_be_direct: bool) -> Tiles:
    """`columns` is the queries x heads of one request. `can_be_direct` allows a row with no stages."""
    if not device.is_hopper:
        return PORTABLE
    if columns <= HOPPER_NARROW.columns:
        return HOPPER_NARROW
    if columns <= HOPPER_MEDIUM.columns:
        return HOPPER_MEDIUM
    if columns < _PREFILL_COLUMNS:
        return HOPPER_WIDE
    return HOPPER_DIRECT_PREFILL if can_be_direct else HOPPER_PREFILL
