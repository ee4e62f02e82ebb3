"""The command lines of the benchmarks and sweeps, with made-up times in place of a GPU."""

import json
import sys

import pytest
import torch

from kernel_shared import benchmark, sweep
from kernel_shared.measure import Case, Measurement


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(times, *arguments):
        cases = [Case(workload, contender, None) for workload, contender in times]
        results = [Measurement(case, time) for case, time in zip(cases, times.values(), strict=True)]
        monkeypatch.setattr(benchmark, "measure", lambda _: results)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
        monkeypatch.setattr(sys, "argv", ["bench.py", *map(str, arguments)])
        benchmark.main(cases, tmp_path / "results" / "more")
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_saving_and_comparing(run, tmp_path):
    run({("short", "ours"): 2.0, ("short", "peer"): 3.0}, "--save")
    later = {("short", "ours"): 1.0, ("short", "peer"): 3.3, ("long", "ours"): 5.0}
    expected = [
        "[1/2] short",
        "ours 1.0000 -50.0% from the saved 2",
        "peer 3.3000 3.30x ours +10.0% from the saved 3",
        "[2/2] long",
        "ours 5.0000 not in the saved results",
    ]
    assert run(later, "--compare") == expected
    assert run(later, "--compare-with", tmp_path / "results/more/some-gpu.json") == expected


def test_a_failed_run_keeps_the_saved_results(run, tmp_path):
    run({("short", "ours"): 2.0}, "--save")
    with pytest.raises(SystemExit, match="failed on a workload"):
        run({("short", "ours"): None}, "--save")
    assert json.loads((tmp_path / "results/more/some-gpu.json").read_text())["times"] == {"short": {"ours": 2.0}}


def test_bad_files_to_compare_with(run, tmp_path):
    with pytest.raises(SystemExit, match="nothing to compare with"):
        run({("short", "ours"): 2.0}, "--compare")
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit, match="not written by --save"):
        run({("short", "ours"): 2.0}, "--compare-with", tmp_path / "other.json")


@pytest.mark.parametrize(("pattern", "message"), [("(", "must be a regular expression"), ("long", "matches 'long'")])
def test_bad_patterns(monkeypatch, capsys, tmp_path, pattern, message):
    cases = [Case("short", "ours", None)]
    monkeypatch.setattr(sys, "argv", ["script.py", "--only", pattern])
    for main in (lambda: benchmark.main(cases, tmp_path), lambda: sweep.main(cases)):
        with pytest.raises(SystemExit):
            main()
        assert message in capsys.readouterr().err
