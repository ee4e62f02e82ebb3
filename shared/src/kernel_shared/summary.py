"""Our speed over the fastest peer's, for each workload and over them all. For the command line and for the docs."""

import statistics
from typing import NamedTuple, TypeAlias

OURS = "ours"
GPU_TIME = "GPU time"
EAGER_LOOP = "eager loop"
Times: TypeAlias = dict[str, dict[str, float | None]]
"""By workload, and then by contender."""


class Ratio(NamedTuple):
    our_time: float
    best_peer: str
    speed_up: float


class Summary(NamedTuple):
    timer: str
    workloads: int
    geometric_mean: float
    worst: float
    worst_workload: str


def row_name(workload: str, timer: str) -> str:
    return f"{workload}, {timer} in us"


def ratios(times: Times, timer: str) -> dict[str, Ratio]:
    """By workload, from the rows of `GPU_TIME` or `EAGER_LOOP` in which both we and some peer have a time."""
    suffix = row_name("", timer)
    result = {}
    for name, row in times.items():
        peers = [(time, peer) for peer, time in row.items() if time and peer != OURS]
        if name.endswith(suffix) and peers and (ours := row.get(OURS)):
            time, peer = min(peers)
            result[name.removesuffix(suffix)] = Ratio(ours, peer, time / ours)
    return result


def summaries(times: Times) -> list[Summary]:
    result = []
    for timer in (GPU_TIME, EAGER_LOOP):
        if speed_ups := [(ratio.speed_up, workload) for workload, ratio in ratios(times, timer).items()]:
            mean = statistics.geometric_mean(speed_up for speed_up, _ in speed_ups)
            result.append(Summary(timer, len(speed_ups), mean, *min(speed_ups)))
    return result
