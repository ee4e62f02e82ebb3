"""Measures a list of cases: compiles them in parallel processes, then times them one by one in this process."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from .accuracy import rms_ratio
from .testing import forget_shortcuts
from .timing import gpu_ms

_MOST_PROCESSES = 16
_SECONDS_BETWEEN_REPORTS = 10
_BYTES_PER_PROCESS = 4 << 30


@dataclass(frozen=True)
class Case:
    workload: str
    contender: str
    prepare: Callable[[], Callable[[], Any]]
    """Makes the inputs, from a freshly seeded generator, and returns the call to time."""
    timer: Callable[[Callable[[], Any]], float] = gpu_ms
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Surrounds both the preparation and the calls."""
    compare: bool = False
    """Whether the call should return the same as the first such case of its workload."""


class Measurement(NamedTuple):
    case: Case
    time: float | None
    difference: float | None = None
    """The largest relative RMS difference from the workload's first compared case."""
    problem: str = ""


def measure(cases: Sequence[Case]) -> Iterator[Measurement]:
    """Time each case. Call this before the process has used the GPU, since it forks."""
    _compile_in_parallel(cases)
    if not torch.cuda.is_available():
        raise SystemExit("Timing needs a GPU, and torch sees none.")
    baseline: dict[str, list[torch.Tensor]] = {}
    for case in cases:
        try:
            with case.context():
                call = _prepared(case)
                difference = _difference(call(), case.workload, baseline) if case.compare else None
                time = case.timer(call)
        except ModuleNotFoundError as error:
            yield Measurement(case, None, problem=f"missing: {error.name} is not installed")
        except Exception as error:  # One broken peer or oversized tile must not cost the whole run.
            yield Measurement(case, None, problem=f"failed: {type(error).__name__}: {str(error).strip()[-200:]}")
        else:
            yield Measurement(case, time, difference)


def _prepared(case: Case) -> Callable[[], Any]:
    torch.manual_seed(0)
    forget_shortcuts()
    return case.prepare()


def _difference(result: Any, workload: str, baseline: dict[str, list[torch.Tensor]]) -> float:
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if workload not in baseline:
        baseline.clear()
        baseline[workload] = [tensor.detach().clone() for tensor in tensors]
        return 0.0
    ratios = [rms_ratio(got, wanted) for got, wanted in zip(tensors, baseline[workload], strict=True)]
    return torch.tensor(ratios).max().item()  # Unlike Python's max, this keeps a NaN.


def _compile_in_parallel(cases: Sequence[Case]) -> None:
    context = multiprocessing.get_context("fork")
    next_case = context.Value("i", 0)

    def work(rank: int) -> None:
        if not torch.cuda.is_available() or rank * _BYTES_PER_PROCESS >= torch.cuda.mem_get_info()[1]:
            return
        while True:
            with next_case.get_lock():
                index = next_case.value
                next_case.value += 1
            if index >= len(cases):
                return
            # Only the disk caches matter here. A failure recurs, and is reported, when the case is timed.
            with contextlib.suppress(Exception), cases[index].context():
                _prepared(cases[index])()
                torch.cuda.synchronize()
            torch.cuda.empty_cache()

    count = min(len(cases), len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    print(f"Compiling {len(cases)} cases in {count} processes", file=sys.stderr, flush=True)
    workers = [context.Process(target=work, args=(rank,)) for rank in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        while worker.is_alive():
            worker.join(_SECONDS_BETWEEN_REPORTS)
            if worker.is_alive():
                print(f"  {min(next_case.value, len(cases))} of {len(cases)} started", file=sys.stderr, flush=True)
