"""Measures a list of cases: compiles them in parallel processes, then times them in this process."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import tree_leaves

from .accuracy import rms_ratio
from .testing import compile_only_what_runs, forget_prepared_calls
from .timing import Context, EagerLoop, gpu_ms

_MOST_PROCESSES = 16
_SECONDS_BETWEEN_REPORTS = 10
_BYTES_PER_PROCESS = 4 << 30

Prepare: TypeAlias = Callable[[], Callable[[], Any]]


class RefusedError(Exception):
    """Raised by a peer that does not support a workload, which is no failure."""


@dataclass(frozen=True)
class Case:
    workload: str
    contender: str
    prepare: Prepare
    """Makes the inputs, from a freshly seeded generator, and returns the call to time."""
    timer: Callable[[Callable[[], Any]], float] = gpu_ms
    """Neighbouring cases with the same workload and the same `EagerLoop` are timed together, in interleaved rounds."""
    context: Context = contextlib.nullcontext
    """Surrounds both the preparation and the calls. Interleaved cases enter it anew for each round."""
    compare: bool = False
    """Whether the call should return the same as the first such case of its workload."""
    precompile: bool | Prepare = True
    """Whether to run the case in a forked process first, or a smaller stand-in to run there for the same kernels."""
    comparable: Callable[[Any], Any] | None = None
    """Brings the call's result into the form in which it is compared, outside the time."""


class Measurement(NamedTuple):
    case: Case
    time: float | None
    difference: float | None = None
    """The largest relative RMS difference from the workload's first compared case."""
    problem: str = ""
    refused: bool = False


def measure(cases: Sequence[Case]) -> Iterator[Measurement]:
    """Time each case. Call this before the process has used the GPU, since it forks."""
    compile_in_parallel(cases)
    if any(case.precompile for case in cases):  # Otherwise the compiling is what is timed.
        compile_only_what_runs()
    if not torch.cuda.is_available():
        raise SystemExit("Timing needs a GPU, and torch sees none.")
    baseline: dict[str, list[torch.Tensor]] = {}
    for (_, timer), group in itertools.groupby(cases, lambda case: (case.workload, case.timer)):
        if isinstance(timer, EagerLoop):
            yield from _interleaved(list(group), timer, baseline)
        else:
            yield from (_alone(case, baseline) for case in group)


def import_before_forking(*modules: str) -> None:
    """Pay for slow imports once. They ask whether there is a GPU, which must not start CUDA in the parent."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)


def _alone(case: Case, baseline: dict[str, list[torch.Tensor]]) -> Measurement:
    try:
        with case.context():
            call = _prepared(case.prepare)
            difference = _difference(call(), case, baseline) if case.compare else None
            return Measurement(case, case.timer(call), difference)
    except Exception as error:  # One broken peer or oversized tile must not cost the whole run.
        return _failed(case, error)


def _interleaved(cases: list[Case], timer: EagerLoop, baseline: dict[str, list[torch.Tensor]]) -> list[Measurement]:
    results: list[Measurement] = []
    working: dict[int, tuple[Callable[[], Any], Context]] = {}
    for index, case in enumerate(cases):
        try:
            with case.context():
                call = _prepared(case.prepare)
                difference = _difference(call(), case, baseline) if case.compare else None
                if not case.compare:
                    call()  # A broken contender has to fail here, where it does not stop the others' rounds.
        except Exception as error:
            results.append(_failed(case, error))
        else:
            results.append(Measurement(case, None, difference))
            working[index] = (call, case.context)
    try:
        for index, time in zip(working, timer.interleaved(list(working.values())) if working else [], strict=True):
            results[index] = results[index]._replace(time=time)
    except Exception as error:
        for index in working:
            results[index] = _failed(cases[index], error)
    return results


def _failed(case: Case, error: Exception) -> Measurement:
    if isinstance(error, RefusedError):
        return Measurement(case, None, problem="refused", refused=True)
    if isinstance(error, ModuleNotFoundError):
        return Measurement(case, None, problem=f"missing: {error.name} is not installed")
    return Measurement(case, None, problem=f"failed: {type(error).__name__}: {str(error).strip()[-200:]}")


def _prepared(prepare: Prepare) -> Callable[[], Any]:
    torch.manual_seed(0)
    forget_prepared_calls()
    return prepare()


def _difference(result: Any, case: Case, baseline: dict[str, list[torch.Tensor]]) -> float:
    if case.comparable:
        result = case.comparable(result)
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if case.workload not in baseline:
        baseline.clear()
        baseline[case.workload] = [tensor.detach().clone() for tensor in tensors]
        return 0.0
    ratios = [rms_ratio(got, wanted) for got, wanted in zip(tensors, baseline[case.workload], strict=True)]
    return torch.tensor(ratios).max().item()  # Unlike Python's max, this keeps a NaN.


def compile_in_parallel(cases: Sequence[Case]) -> None:
    """Fill the compilers' disk caches. Call this before the process has used the GPU, since it forks."""
    cases = [case for case in cases if case.precompile]
    if not cases:
        return
    compile_only_what_runs()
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
            case = cases[index]
            # Only the disk caches matter here. A failure recurs, and is reported, when the case is timed.
            with contextlib.suppress(Exception), case.context():
                _prepared(case.precompile if callable(case.precompile) else case.prepare)()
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
