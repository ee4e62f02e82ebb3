"""The command line behind each package's `benchmarks/bench.py`."""

import argparse
import importlib.metadata
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .measure import Case, measure
from .peers import PEER_DISTRIBUTIONS
from .testing import peak_bytes

OURS = "ours"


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


def main(cases: Sequence[Case], results_folder: Path) -> None:
    """Time `cases`, in which each workload starts with the contender `OURS`, and print each peer's ratio to it."""
    parser = argparse.ArgumentParser(description="Time the kernel beside its peers.")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="time the cases whose 'workload: contender' matches"
    )
    parser.add_argument("--save", action="store_true", help=f"write the times to {results_folder.name}/<gpu>.json")
    options = parser.parse_args()
    if options.save and options.only:
        parser.error("--save replaces the whole file, so it cannot be combined with --only")
    cases = [case for case in cases if re.search(options.only, f"{case.workload}: {case.contender}")]
    if not cases:
        parser.error(f"no case matches {options.only!r}")

    times: dict[str, dict[str, float | None]] = {}
    for case, time, difference, problem in measure(cases):
        if case.workload not in times:
            print(case.workload)
        row = times.setdefault(case.workload, {})
        row[case.contender] = None if time is None else float(f"{time:.4g}")
        line = problem if time is None else f"{time:9.4f}"
        if time and case.contender != OURS and (ours := row.get(OURS)):
            line += f"  {time / ours:6.2f}x ours"
        if difference:
            line += f"  (results differ by {difference:.1e})"
        print(f"  {case.contender:28}{line}", flush=True)

    if any(row.get(OURS, 0) is None for row in times.values()):
        raise SystemExit("The kernel failed on a workload.")
    if options.save:
        _save(times, results_folder)


def _save(times: dict[str, dict[str, float | None]], folder: Path) -> None:
    gpu = torch.cuda.get_device_name()
    installed = {re.sub(r"[_.]", "-", each.name.lower()): each.version for each in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in ("torch", "triton", *PEER_DISTRIBUTIONS) if name in installed}
    folder.mkdir(exist_ok=True)
    path = folder / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"
    path.write_text(json.dumps({"gpu": gpu, "versions": versions, "times": times}, indent=1) + "\n")
    print(f"Saved {path}")
