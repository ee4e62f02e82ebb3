"""The command line behind each package's `benchmarks/bench*.py`."""

import argparse
import importlib.metadata
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .measure import Case, compile_in_parallel, measure
from .peers import PEER_DISTRIBUTIONS
from .summary import EAGER_LOOP, GPU_TIME, Times, row_name, summaries
from .summary import OURS as OURS
from .testing import compile_only_what_runs, peak_bytes
from .timing import EagerLoop, gpu_us

_DRAWN_WORKLOADS = 48


def with_backward(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], Any]:
    """A call that runs `forward(*inputs)` and returns the output and every input's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grad_output = torch.randn_like(forward(*leaves), memory_format=torch.contiguous_format)

    def call() -> Any:
        output = forward(*leaves)
        return output, torch.autograd.grad(output, leaves, grad_output)

    return call


def backward_alone(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], Any]:
    """A call that returns every input's gradient, from one run of `forward(*inputs)` made now."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = forward(*leaves)
    return partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)


def peak_mib(call: Callable[[], object]) -> float:
    """In place of a timer: the most memory that `call` holds at once, beyond its inputs."""
    return peak_bytes(call) / 2**20


def eager_and_gpu(cases: Sequence[Case], *, seconds: float = EagerLoop.seconds) -> list[Case]:
    """Two rows for each workload of `cases`: its time in an eager loop of `seconds`, and its GPU time."""
    result = []
    for workload, group in itertools.groupby(cases, lambda case: case.workload):
        contenders = list(group)
        eager, gpu = row_name(workload, EAGER_LOOP), row_name(workload, GPU_TIME)
        result += [replace(case, workload=eager, timer=EagerLoop(seconds)) for case in contenders]
        result += [replace(case, workload=gpu, timer=gpu_us, precompile=False) for case in contenders]
    return result


def matching(
    cases: Sequence[Case], parser: argparse.ArgumentParser, pattern: str, noun: str, label: Callable[[Case], str]
) -> list[Case]:
    """The cases whose label matches `--only`. A malformed pattern, or one that matches none, ends the command."""
    try:
        chosen = [case for case in cases if re.search(pattern, label(case))]
    except re.error as error:
        parser.error(f"--only must be a regular expression: {error}")
    if not chosen:
        parser.error(f"no {noun} matches {pattern!r}")
    return chosen


def main(
    cases: Sequence[Case],
    results_folder: Path,
    *,
    draw: Callable[[int, int], Sequence[Case]] | None = None,
    tolerance: float | None = None,
    summarize: bool = False,
) -> None:
    """Time `cases`, in which each workload starts with the contender `OURS`, and print each peer's ratio to it.

    Args:
        draw: Makes other cases from a seed and a number of workloads, for `--seed` and `--count`.
        tolerance: A larger difference between compared results fails the run, once everything has been timed.
        summarize: End with the geometric mean and the worst of the rows that `eager_and_gpu` made.
    """
    parser = argparse.ArgumentParser(description="Time the kernel beside its peers.")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="time the cases whose 'workload: contender' matches"
    )
    parser.add_argument("--save", action="store_true", help=f"write the times to {results_folder.name}/<gpu>.json")
    parser.add_argument("--compare", action="store_true", help="show each change from this GPU's saved results")
    parser.add_argument("--compare-with", type=Path, metavar="FILE", help="the same, for any file of saved results")
    stages = parser.add_mutually_exclusive_group()
    stages.add_argument("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    stages.add_argument("--no-precompile", action="store_true", help="skip that stage, when the caches are warm")
    if draw:
        parser.add_argument("--seed", type=int, metavar="N", help="draw new workloads in place of the fixed ones")
        parser.add_argument("--count", type=int, metavar="N", help=f"how many to draw (default: {_DRAWN_WORKLOADS})")
    options = parser.parse_args()
    if draw and options.seed is not None:
        if options.save:
            parser.error("--save is for the fixed workloads, so it cannot be combined with --seed")
        if options.count is not None and options.count < 1:
            parser.error("--count must be at least 1")
        cases = draw(options.seed, options.count or _DRAWN_WORKLOADS)
    elif draw and options.count is not None:
        parser.error("--count needs --seed")
    if options.save and options.compile_only:
        parser.error("--compile-only times nothing, so it cannot be combined with --save")
    if options.save and options.only:
        parser.error("--save replaces the whole file, so it cannot be combined with --only")
    cases = matching(cases, parser, options.only, "case", lambda case: f"{case.workload}: {case.contender}")
    if options.compile_only:
        compile_in_parallel(cases)
        return
    if options.no_precompile:
        compile_only_what_runs()  # As the stage that filled the caches did.
        cases = [replace(case, precompile=False) for case in cases]

    saved = _load(options.compare_with) if options.compare_with else None
    workloads = len({case.workload for case in cases})
    times: Times = {}
    disagreements = []
    for case, time, difference, problem, refused in measure(cases):
        if refused:
            continue
        if options.compare and saved is None:  # Asking for the GPU's name any sooner would stop `measure` from forking.
            saved = _load(_results_file(results_folder))
        if case.workload not in times:
            print(f"[{len(times) + 1}/{workloads}] {case.workload}")
        row = times.setdefault(case.workload, {})
        row[case.contender] = None if time is None else float(f"{time:.4g}")
        line = problem if time is None else f"{time:9.4f}"
        if time and case.contender != OURS and (ours := row.get(OURS)):
            line += f"  {time / ours:6.2f}x ours"
        if time and saved is not None:
            before = saved.get(case.workload, {}).get(case.contender)
            line += f"  {time / before - 1:+.1%} from the saved {before:g}" if before else "  not in the saved results"
        if difference:
            line += f"  (results differ by {difference:.1e})"
            if tolerance is not None and not difference <= tolerance:  # NaN too.
                line += "  TOO LARGE"
                disagreements.append(f"\n  {case.workload}: {case.contender}, by {difference:.1e}")
        print(f"  {case.contender:32}{line}", flush=True)

    for each in summaries(times) if summarize else ():
        print(
            f"Speed-up over the best peer, {each.timer}: geometric mean {each.geometric_mean:.2f}x of {each.workloads},"
            f" worst {each.worst:.2f}x ({each.worst_workload})"
        )
    if disagreements:
        raise SystemExit(f"Results differ by more than {tolerance:g}:{''.join(disagreements)}")
    if any(row.get(OURS, 0) is None for row in times.values()):
        raise SystemExit("The kernel failed on a workload.")
    if options.save:
        _save(times, _results_file(results_folder))


def _results_file(folder: Path) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', torch.cuda.get_device_name().lower())}.json"


def _load(file: Path) -> Times:
    try:
        return {workload: dict(row) for workload, row in json.loads(file.read_text())["times"].items()}
    except OSError as error:
        raise SystemExit(f"There is nothing to compare with: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SystemExit(f"{file} was not written by --save.") from None


def _save(times: Times, file: Path) -> None:
    installed = {re.sub(r"[_.]", "-", each.name.lower()): each.version for each in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in ("torch", "triton", *PEER_DISTRIBUTIONS) if name in installed}
    results = {"gpu": torch.cuda.get_device_name(), "versions": versions, "times": times}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Saved {file}")
