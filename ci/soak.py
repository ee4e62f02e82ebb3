"""Looks for races: repeats small calls thousands of times, and fails if one result differs from the first by a bit."""

import argparse
import faulthandler
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernel_shared.testing import captured, compile_only_what_runs, recorded_compiles
from kernel_shared.timing import empty_l2

from .gpus import check_card
from .layout import PACKAGES
from .memcheck import kernel_names
from .run_tests import visible_card
from .soak_cases import CASES, Call

_RUNS_PER_EAGER_RUN = 30
_SHARING_PROCESSES = 3
_MOST_COMPILING_PROCESSES = 16
_BYTES_PER_PROCESS = 2 << 30

# Forking spares each process the imports, and works because this one never uses the GPU itself.
_FORK = multiprocessing.get_context("fork")


def count_differing(call: Call, runs: int, *, cold: bool) -> int:
    """How many of `runs` results differ from a first one.

    A few runs are eager, so that each kernel starts on an idle GPU. The rest replay a CUDA graph, which is far quicker.
    """
    first = [_bytes(result).clone() for result in tree_leaves(call())]
    differing = torch.zeros((), dtype=torch.int64, device=first[0].device)

    def run() -> None:
        if cold:
            empty_l2()
        results = [_bytes(result) for result in tree_leaves(call())]
        differing.add_(torch.stack([(a != b).any() for a, b in zip(results, first, strict=True)]).any())
        # The next run gets the same memory, where an element that it fails to write would look right.
        for result in results:
            result.fill_(0xFF)

    eager_runs = runs // _RUNS_PER_EAGER_RUN
    for _ in range(eager_runs):
        run()
    graph, _ = captured(run)  # Its warm-up is one more.
    for _ in range(runs - eager_runs - 1):
        graph.replay()
    return int(differing)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _prepared(package: str, name: str) -> Call:
    compile_only_what_runs()
    torch.manual_seed(0)
    with torch.device("cuda"):
        return CASES[package][name]()


def _first_call(package: str, name: str) -> list[str]:
    """Fills Triton's cache, and returns the kernels that this process had not launched before."""
    with recorded_compiles() as launched:
        _prepared(package, name)()
    torch.cuda.synchronize()
    return [kernel.rpartition(".")[2] for kernel in launched]


def _soak(package: str, name: str, runs: int, together: Any) -> list[int]:
    """The differing runs with a warm L2 cache and with a cold one. The processes start each `together`."""
    call, counts = _prepared(package, name), []
    for cold in (False, True):
        call()
        together.wait(timeout=120)
        counts.append(count_differing(call, runs, cold=cold))
    return counts


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, _FORK, initializer=faulthandler.enable)


def _look_at_card(packages: Sequence[str]) -> tuple[bool, int]:
    """Whether the GPU is a Hopper, and its bytes of memory."""
    for package in packages:
        check_card(package, visible_card())
    return torch.cuda.get_device_capability()[0] == 9, torch.cuda.mem_get_info()[1]


def _compile_every_kernel(cases: Sequence[tuple[str, str]], packages: Sequence[str]) -> None:
    with _processes(1) as process:
        hopper, memory = process.submit(_look_at_card, packages).result()
    count = min(len(cases), len(os.sched_getaffinity(0)), _MOST_COMPILING_PROCESSES, memory // _BYTES_PER_PROCESS)
    print(f"Compiling {len(cases)} cases in {count} processes", flush=True)
    with _processes(count) as processes:
        calls = [(package, processes.submit(_first_call, package, name)) for package, name in cases]
        launched = {(package, kernel) for package, call in calls for kernel in call.result()}
    if missed := {(package, kernel) for package in packages for kernel in kernel_names(package, hopper)} - launched:
        raise SystemExit(f"No case in ci/soak_cases.py launches {', '.join(map('.'.join, sorted(missed)))}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="+", choices=PACKAGES)
    parser.add_argument("--runs", type=int, default=3000, help="of each case, in each of four conditions")
    options = parser.parse_args()
    if options.runs < _SHARING_PROCESSES:
        parser.error(f"--runs must be at least {_SHARING_PROCESSES}, got {options.runs}")
    cases = [(package, name) for package in options.packages for name in CASES[package]]
    _compile_every_kernel(cases, options.packages)

    print(f"{f'Runs that differ, of {options.runs}':60}{'warm':>6}{'cold':>6}{'warm, shared':>14}{'cold, shared':>14}")
    failures = 0
    with _FORK.Manager() as manager, _processes(_SHARING_PROCESSES) as processes:
        for package, name in cases:
            counts: list[int] = []
            for sharing in (1, _SHARING_PROCESSES):
                together = manager.Barrier(sharing)
                shares = [len(range(rank, options.runs, sharing)) for rank in range(sharing)]
                soaks = [processes.submit(_soak, package, name, share, together) for share in shares]
                counts += map(sum, zip(*(soak.result() for soak in soaks), strict=True))
            print("{:60}{:6}{:6}{:14}{:14}".format(f"{package}: {name}", *counts), flush=True)
            failures += any(counts)
    if failures:
        raise SystemExit(f"{failures} of {len(cases)} cases did not repeat their results.")
    print(f"All {len(cases)} cases repeated their results in {4 * options.runs} runs each.")


if __name__ == "__main__":
    main()
