"""GPU time and host time of a call, measured apart."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

_WARM_UPS = 3
_SPIN_CYCLES = 6_000_000  # About 3 ms.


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
