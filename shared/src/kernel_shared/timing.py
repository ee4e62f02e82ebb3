"""The GPU time of a call, its host time, and the time that it takes in an eager loop."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

_WARM_UPS = 3
_SPIN_CYCLES = 6_000_000  # About 3 ms.
# Long enough to hide the closing synchronize, and far shorter than the host's changes of speed.
_ROUND_SECONDS = 0.01
_FEWEST_ROUNDS = 5
_PER_SECOND = {"us": 1e6, "ms": 1e3}

Context: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(64 << 20, device="cuda")


def empty_l2() -> None:
    _larger_than_l2().sum()


def gpu_ms(call: Callable[[], object], *, repeats: int = 15, cold: bool = True) -> float:
    """The median GPU time of `call`, starting from an empty L2 cache unless `cold` is false.

    The GPU spins before each repetition so that the host runs ahead. Otherwise a short kernel would show the time
    that Python takes to launch it.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_WARM_UPS + repeats)]
    for start, end in events:
        if cold:
            empty_l2()
        torch.cuda._sleep(_SPIN_CYCLES)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[_WARM_UPS:])


def gpu_us(call: Callable[[], object]) -> float:
    return gpu_ms(call) * 1e3


def busy_ms(call: Callable[[], object], *, calls: int = 3) -> float:
    """The sum of the times of `call`'s kernels and copies, for a call with too many launches to hide behind a spin."""
    for _ in range(_WARM_UPS):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    times = [event.time_range.elapsed_us() for event in profile.events() or () if event.device_type.name == "CUDA"]
    if not times:
        raise RuntimeError("torch's profiler recorded no work on the GPU; it needs CUPTI")
    return sum(times) / calls / 1e3


def replay_ms(call: Callable[[], object], *, calls: int = 20) -> float:
    """The GPU time of `call` inside a CUDA graph with a warm L2 cache, for kernels of a few microseconds."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return gpu_ms(graph.replay, cold=False) / calls


def host_us(call: Callable[[], object], *, calls: int = 300, rounds: int = 7) -> float:
    """The host time of one eager call, as the best of several loops. The kernel must be shorter than that."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return min(times)


def wall_seconds(call: Callable[[], object], *, calls: int = 1) -> float:
    """The wall-clock time per call of one loop, which starts on an idle GPU and ends when the GPU is idle again."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@dataclass(frozen=True)
class EagerLoop:
    """A timer for what a user waits for: the time per call in a loop, whether the host or the GPU sets the pace."""

    seconds: float = 1.0
    """How long to go on, for all the interleaved calls together. Slow calls overrun it to get enough rounds."""
    unit: Literal["us", "ms"] = "us"

    def __call__(self, call: Callable[[], object]) -> float:
        return self.interleaved([(call, contextlib.nullcontext)])[0]

    def interleaved(self, contenders: Sequence[tuple[Callable[[], object], Context]]) -> list[float]:
        """The time of each call, from short loops in turn. A call's context surrounds each of its loops, untimed.

        The host's speed drifts by 10 to 20% over seconds, so only neighbouring loops can be compared. The first time is
        a median. Each other is that times the median of its ratios to the first, round by round.
        """

        def next_round(previous: list[float]) -> list[float]:
            times = []
            for (call, context), seconds in zip(contenders, previous, strict=True):
                with context():
                    times.append(wall_seconds(call, calls=math.ceil(_ROUND_SECONDS / seconds)))
            return times

        latest = next_round([_ROUND_SECONDS] * len(contenders))  # One call each, to warm up.
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + self.seconds
        while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
            latest = next_round(latest)
            rounds.append(latest)
        first = statistics.median(times[0] for times in rounds) * _PER_SECOND[self.unit]
        return [first * statistics.median(times[i] / times[0] for times in rounds) for i in range(len(contenders))]
