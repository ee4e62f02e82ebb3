"""The benchmarks' and sweeps' command lines, and their eager loops, with made-up times in place of a GPU."""

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path

import pytest
import torch

from kernel_shared import benchmark, measure, small_attention, sweep, timing
from kernel_shared.measure import Case, Measurement, RefusedError
from kernel_shared.timing import EagerLoop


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


class Machine:
    """A clock that moves only when a call spends host time, or when the host waits for the GPU."""

    def __init__(self):
        self.now = self.gpu_free = 0.0
        self.log = []

    def perf_counter(self):
        return self.now

    def synchronize(self):
        self.now = max(self.now, self.gpu_free)

    def case(self, name, host, *, gpu=0.0, slowdown=lambda _now: 1.0, workload="small", **options):
        def call():
            self.log.append(name)
            self.now += host * slowdown(self.now)
            self.gpu_free = max(self.now, self.gpu_free) + gpu

        return Case(workload, name, lambda: call, **{"timer": EagerLoop(), "precompile": False, **options})

    def turns(self):
        return [name for name, _ in itertools.groupby(self.log)]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "time", machine)
    monkeypatch.setattr(torch.cuda, "synchronize", machine.synchronize)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return machine


def times_of(*cases):
    return [result.time for result in measure.measure(cases)]


def test_an_eager_loop_runs_at_the_pace_of_the_slower_side(machine):
    bound_by_host, bound_by_gpu = machine.case("a", 50e-6, gpu=20e-6), machine.case("b", 20e-6, gpu=80e-6)
    assert times_of(bound_by_host, bound_by_gpu) == pytest.approx([50, 80], rel=0.01)
    assert EagerLoop(unit="ms")(bound_by_gpu.prepare()) == pytest.approx(0.08, rel=0.01)


def test_only_the_contenders_of_one_workload_take_turns(machine):
    times_of(machine.case("a", 1e-4), machine.case("b", 3e-4), machine.case("c", 1e-4, workload="other"))
    *turns, last = machine.turns()
    assert (turns, last) == (["a", "b"] * (len(turns) // 2), "c")
    assert len(turns) > 50
    assert machine.now == pytest.approx(2 * EagerLoop().seconds, rel=0.05)


def test_slow_calls_overrun_the_budget_for_a_median(machine):
    assert times_of(machine.case("a", 2.0), machine.case("b", 3.0)) == pytest.approx([2e6, 3e6])
    assert machine.turns() == ["a", "b"] * (2 + timing._FEWEST_ROUNDS)


def test_a_ratio_survives_drift_and_stalls(machine):
    def slowdown(now):
        return (1 + 0.4 * now) * (5 if now % 0.25 < 0.02 else 1)

    ours, peer = times_of(machine.case("a", 1e-4, slowdown=slowdown), machine.case("b", 2e-4, slowdown=slowdown))
    assert peer / ours == pytest.approx(2, rel=0.01)


def test_a_context_covers_only_its_own_rounds_and_is_not_timed(machine):
    @contextlib.contextmanager
    def patched():
        machine.log.append("patch")
        machine.now += 0.01
        yield
        machine.log.append("unpatch")

    assert times_of(machine.case("a", 1e-4, context=patched), machine.case("b", 1e-4)) == pytest.approx([100, 100])
    turns = machine.turns()
    assert turns == ["patch", "a", "unpatch", "b"] * (len(turns) // 4)


def test_a_broken_peer_does_not_stop_the_others(machine):
    missing = Case("small", "missing", lambda: __import__("no_such_peer"), EagerLoop(), precompile=False)
    broken = machine.case("broken", 1e-4, slowdown=lambda _: 1 / 0)
    results = list(measure.measure([machine.case("a", 1e-4), missing, broken, machine.case("b", 2e-4)]))
    assert [result.time for result in results] == pytest.approx([100, None, None, 200])
    assert [result.problem.partition(":")[0] for result in results] == ["", "missing", "failed", ""]


def test_a_failure_between_rounds_costs_one_workload(machine):
    late = machine.case("late", 1e-4, slowdown=lambda now: 1 / (now < 0.5))
    times = times_of(machine.case("a", 1e-4), late, machine.case("a", 1e-4, workload="other"))
    assert times == pytest.approx([None, None, 100])


def test_interleaved_results_are_compared(machine):
    def returning(value):
        spend = machine.case("a", 1e-3).prepare()
        return Case(
            "small", "", lambda: lambda: (spend(), torch.tensor(value)), EagerLoop(), compare=True, precompile=False
        )

    assert [result.difference for result in measure.measure([returning(2.0), returning(3.0)])] == [0, 0.5]


def test_each_workload_gets_both_rows_and_compiles_once():
    cases = benchmark.eager_and_gpu([Case("a", "ours", None), Case("a", "peer", None), Case("b", "ours", None)])
    assert [(case.workload, case.contender, case.timer, case.precompile) for case in cases] == [
        ("a, eager loop in us", "ours", EagerLoop(), True),
        ("a, eager loop in us", "peer", EagerLoop(), True),
        ("a, GPU time in us", "ours", timing.gpu_us, False),
        ("a, GPU time in us", "peer", timing.gpu_us, False),
        ("b, eager loop in us", "ours", EagerLoop(), True),
        ("b, GPU time in us", "ours", timing.gpu_us, False),
    ]


@pytest.fixture
def run_cases(machine, monkeypatch, tmp_path, capsys):
    def run(cases, *arguments, **options):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
        monkeypatch.setattr(sys, "argv", ["bench.py", *arguments])
        benchmark.main(cases, tmp_path, **options)
        return capsys.readouterr().out

    return run


def returning(contender, value, workload="small", time=1.0, **options):
    return Case(workload, contender, lambda: lambda: torch.tensor(value), lambda _: time, precompile=False, **options)


@pytest.mark.parametrize("timer", [EagerLoop(), lambda _: 1.0])
def test_a_peer_that_refuses_is_left_out(run_cases, machine, tmp_path, timer):
    def refuse():
        raise RefusedError

    cases = [machine.case("ours", 1e-3, timer=timer), Case("small", "picky", refuse, timer, precompile=False)]
    assert "picky" not in run_cases(cases, "--save")
    assert list(json.loads((tmp_path / "some-gpu.json").read_text())["times"]["small"]) == ["ours"]


@pytest.mark.parametrize("wrong", [3.0, torch.nan])
def test_a_large_difference_fails_the_run(run_cases, tmp_path, wrong):
    ours, negated = returning("ours", 2.0, compare=True), returning("a", -2.01, compare=True, comparable=torch.neg)
    cases = [ours, negated, returning("b", wrong, compare=True)]
    with pytest.raises(SystemExit, match=r"more than 0.1:\n  small: b, by \S+$"):
        run_cases(cases, "--save", tolerance=0.1)
    assert not list(tmp_path.iterdir())
    run_cases(cases)


def test_the_summary_is_against_each_best_peer(run_cases):
    times = {
        "a, GPU time in us": {"ours": 1.0, "x": 9.0, "y": 8.0},
        "a, eager loop in us": {"ours": 4.0, "x": 1.0, "y": 2.0},
        "b, GPU time in us": {"ours": 2.0, "x": 1.0},
        "no peer, GPU time in us": {"ours": 2.0},
    }
    cases = [returning(name, 0.0, workload, time) for workload, row in times.items() for name, time in row.items()]
    assert run_cases(cases, summarize=True).splitlines()[-2:] == [
        "Speed-up over the best peer, GPU time: geometric mean 2.00x of 2, worst 0.50x (b)",
        "Speed-up over the best peer, eager loop: geometric mean 0.25x of 1, worst 0.25x (a)",
    ]


def test_a_seed_draws_other_workloads(run_cases, capsys):
    def run(*arguments):
        fixed = [returning("ours", 0.0, "fixed")]
        return run_cases(fixed, *arguments, draw=lambda seed, count: [returning("ours", 0.0, f"{count} from {seed}")])

    assert "fixed" in run()
    assert "48 from 0" in run("--seed", "0")
    assert "5 from 7" in run("--seed", "7", "--count", "5")
    refusals = {"--seed 0 --save": "combined with --seed", "--count 5": "needs --seed", "--seed 1 --count 0": "least 1"}
    for arguments, message in refusals.items():
        with pytest.raises(SystemExit):
            run(*arguments.split())
        assert message in capsys.readouterr().err


def test_the_stages_run_apart(monkeypatch, tmp_path):
    stages = []
    monkeypatch.setattr(benchmark, "compile_in_parallel", lambda cases: stages.append(("compile", cases[0].precompile)))
    monkeypatch.setattr(benchmark, "measure", lambda cases: stages.append(("measure", cases[0].precompile)) or [])
    for option in ("--compile-only", "--no-precompile"):
        monkeypatch.setattr(sys, "argv", ["bench.py", option])
        benchmark.main([Case("short", "ours", None)], tmp_path)
    assert stages == [("compile", True), ("measure", False)]


def test_first_calls_start_with_nothing_compiled(monkeypatch, tmp_path):
    seen = []

    def main(cases, _folder):
        seen.append((list(Path(os.environ["TRITON_CACHE_DIR"]).iterdir()), [case.precompile for case in cases]))

    (tmp_path / "a compiled kernel").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(benchmark, "main", main)
    small_attention.first_calls_main(small_attention.sdpa, tmp_path)
    assert seen == [([], [False] * 3)]
