"""The command line behind each package's `benchmarks/tune.py`."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

from .benchmark import matching
from .measure import Case, measure
from .timing import gpu_ms


def candidates(
    workload: str,
    prepare: Callable[[], Callable[[], Any]],
    tuning: ModuleType,
    selector: str,
    rows: Iterable[tuple[Any, ...]],
    timer: Callable[[Callable[[], Any]], float] = gpu_ms,
) -> list[Case]:
    """Cases that time a workload as tuned now, and then with `tuning.<selector>` forced to return each of `rows`."""
    cases = [Case(workload, "current table", prepare, timer, compare=True)]
    for row in rows:
        forced = partial(mock.patch.object, tuning, selector, return_value=row)
        cases.append(Case(workload, f"{type(row).__name__}{tuple(row)}", prepare, timer, forced, compare=True))
    return cases


def main(cases: Sequence[Case]) -> None:
    parser = argparse.ArgumentParser(description="Time candidate rows for the tile tables, fastest first.")
    parser.add_argument("--only", default="", metavar="REGEX", help="sweep the workloads whose name matches")
    options = parser.parse_args()
    cases = matching(cases, parser, options.only, "workload", lambda case: case.workload)
    for workload, group in itertools.groupby(measure(cases), lambda result: result.case.workload):
        print(workload)
        for case, time, difference, problem, _ in sorted(group, key=lambda result: result.time or float("inf")):
            outcome = problem or f"{time:9.4f}  differs by {difference:.0e}"
            print(f"  {case.contender:48}{outcome}", flush=True)
