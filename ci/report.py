"""Rewrites the tables of docs/performance.md, and the README's chart, from the saved benchmark results.

A table lies between the comments `<!-- results: FOLDER REGEX -->` and `<!-- end -->`. It shows the workloads that match
the optional REGEX, from every GPU's file in FOLDER.
"""

import json
import re
from pathlib import Path

from .chart import CHART, expected_chart
from .layout import ROOT

PAGE = ROOT / "docs" / "performance.md"
_OURS = "ours"
_BLOCK = re.compile(r"(<!-- results: (\S+) ?(.*?) -->\n)(?s:.*?)(<!-- end -->)")


def _cell(workload: str, times: dict[str, float | None], contender: str) -> str:
    time, ours = times.get(contender), times.get(_OURS)
    if time is None:
        return "not run" if contender in times else ""
    if contender == _OURS or not ours:
        return f"{time:g}"
    return f"{time:g} ({ours / time if workload.endswith('/s') else time / ours:.2f}x)"


def _table(file: Path, pattern: str) -> str:
    results = json.loads(file.read_text())
    rows = {workload: times for workload, times in results["times"].items() if re.search(pattern, workload)}
    if not rows:
        raise SystemExit(f"No workload of {file.relative_to(ROOT)} matches {pattern!r}.")
    contenders = list(dict.fromkeys(contender for times in rows.values() for contender in times))
    lines = [[results["gpu"], *contenders], ["---"] * (1 + len(contenders))]
    lines += [[name, *(_cell(name, times, contender) for contender in contenders)] for name, times in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _block(match: re.Match[str]) -> str:
    opening, folder, pattern, closing = match.groups()
    files = sorted((ROOT / folder).glob("*.json"))
    if not files:
        raise SystemExit(f"{folder} holds no results.")
    return opening + "".join(f"\n{_table(file, pattern)}" for file in files) + "\n" + closing


def expected_page() -> str:
    return _BLOCK.sub(_block, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(expected_page())
    CHART.write_text(expected_chart())
