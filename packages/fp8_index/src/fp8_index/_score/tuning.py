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

    0 chooses `kernels/score_sm90.py`, which needs Hopper and 4 warps, and has one step in flight.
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
HOPPER_NARROW = Tiles(
    columns=64, keys=64, warps=4, stages=5, programs_per_multiprocessor=4, fewest_steps=4, split_sum=True, requests=256
)
HOPPER_MEDIUM = Tiles(
    columns=128, keys=64, warps=4, stages=5, programs_per_multiprocessor=3, fewest_steps=4, split_sum=True, requests=256
)
# 256 columns take nearly all of a thread's registers, so two programs fit.
HOPPER_WIDE = Tiles(
    columns=256, keys=64, warps=4, stages=5, programs_per_multiprocessor=2, fewest_steps=4, split_sum=True, requests=256
)
# Shares count the keys that the causal limit hides too, so they are uneven, and two rounds of them even out.
HOPPER_PREFILL = Tiles(
    columns=256, keys=64, warps=4, stages=5, programs_per_multiprocessor=4, fewest_steps=8, split_sum=True, requests=256
)
# The keys of a prefill come from L2, so one step in flight is enough. Decoding is faster with the rows above.
HOPPER_DIRECT_PREFILL = Tiles(
    columns=256, keys=64, warps=4, stages=0, programs_per_multiprocessor=8, fewest_steps=8, split_sum=True, requests=128
)
# Fits 101,376 bytes of shared memory at 128 heads of 256, widened to float16.
PORTABLE = Tiles(
    columns=64, keys=32, warps=4, stages=3, programs_per_multiprocessor=8, fewest_steps=4, split_sum=False, requests=64
)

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
