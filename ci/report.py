"""Rewrites the tables of docs/performance.md, and the README's chart, from the saved benchmark results.

A table lies between the comments `<!-- results: FOLDER REGEX -->` and `<!-- end -->`. It shows the workloads that match
the optional REGEX, from every GPU's file in FOLDER. With `ratios:` in place of `results:`, it has one row for a
workload's GPU time and eager loop, against the best peer alone. With `summary:`, it has their geometric mean and worst.
"""

import json
import re
from pathlib import Path

from kernel_shared.summary import EAGER_LOOP, GPU_TIME, OURS, Times, ratios, summaries

from .chart import CHART, expected_chart
from .layout import ROOT

PAGE = ROOT / "docs" / "performance.md"
_MORE_IS_BETTER = ("/s", "most residues")
_BLOCK = re.compile(r"(<!-- (results|ratios|summary): (\S+) ?(.*?) -->\n)(?s:.*?)(<!-- end -->)")


def _cell(workload: str, times: dict[str, float | None], contender: str) -> str:
    time, ours = times.get(contender), times.get(OURS)
    if time is None:
        return "not run" if contender in times else ""
    if contender == OURS or not ours:
        return f"{time:g}"
    return f"{time:g} ({ours / time if workload.endswith(_MORE_IS_BETTER) else time / ours:.2f}x)"


def _results(gpu: str, rows: Times) -> list[list[str]]:
    contenders = list(dict.fromkeys(contender for times in rows.values() for contender in times))
    lines = [[name, *(_cell(name, times, contender) for contender in contenders)] for name, times in rows.items()]
    return [[gpu, *contenders], *lines]


def _ratios(gpu: str, rows: Times) -> list[list[str]]:
    eager = ratios(rows, EAGER_LOOP)
    lines = [[gpu, "Our GPU time in us", "Best peer", "Speed-up", "In an eager loop"]]
    for name, ratio in ratios(rows, GPU_TIME).items():
        in_loop = f"{eager[name].speed_up:.2f}x" if name in eager else "not run"
        lines.append([name, f"{ratio.our_time:g}", ratio.best_peer, f"{ratio.speed_up:.2f}x", in_loop])
    return lines


def _summary(gpu: str, rows: Times) -> list[list[str]]:
    lines = [[gpu, "Workloads", "Geometric mean", "Worst", "Worst workload"]]
    for timer, workloads, mean, worst, worst_workload in summaries(rows):
        lines.append([timer[0].upper() + timer[1:], str(workloads), f"{mean:.2f}x", f"{worst:.2f}x", worst_workload])
    return lines


_KINDS = {"results": _results, "ratios": _ratios, "summary": _summary}


def _table(kind: str, file: Path, pattern: str) -> str:
    results = json.loads(file.read_text())
    rows = {workload: times for workload, times in results["times"].items() if re.search(pattern, workload)}
    if not rows:
        raise SystemExit(f"No workload of {file.relative_to(ROOT)} matches {pattern!r}.")
    header, *lines = _KINDS[kind](results["gpu"], rows)
    if not lines:
        raise SystemExit(f"{file.relative_to(ROOT)} has no GPU times or eager loops beside a peer's.")
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def _block(match: re.Match[str]) -> str:
    opening, kind, folder, pattern, closing = match.groups()
    files = sorted((ROOT / folder).glob("*.json"))
    if not files:
        raise SystemExit(f"{folder} holds no results.")
    return opening + "".join(f"\n{_table(kind, file, pattern)}" for file in files) + "\n" + closing


def expected_page() -> str:
    return _BLOCK.sub(_block, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(expected_page())
    CHART.write_text(expected_chart())
