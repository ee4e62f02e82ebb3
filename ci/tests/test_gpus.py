"""A GPU session passes only on the card that the table names."""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ci import matrix, run_tests
from ci.gpus import GPU_FOR, Card, check_card
from ci.layout import PACKAGES, ROOT

T4 = Card("Tesla T4", "nvidia", (7, 5))
A100 = Card("NVIDIA A100", "nvidia", (8, 0))
H100 = Card("NVIDIA H100", "nvidia", (9, 0))
B200 = Card("NVIDIA B200", "nvidia", (10, 0))
MI250 = Card("Instinct MI250", "amd", (9, 0))


def test_the_table_covers_every_package():
    assert set(GPU_FOR) == set(PACKAGES)


@pytest.mark.parametrize(
    ("package", "right", "wrong", "message"),
    [
        ("fp8_index", H100, A100, r"need an NVIDIA GPU of sm90, but torch sees NVIDIA A100 \(sm80\)"),
        ("fp8_index", H100, B200, r"sees NVIDIA B200 \(sm100\)"),
        ("fp8_index", H100, MI250, r"sees Instinct MI250 \(amd\)"),
        ("rotary", A100, T4, r"need an NVIDIA GPU of sm80 or later, but torch sees Tesla T4 \(sm75\)"),
        ("rotary", B200, None, "sees no GPU"),
    ],
)
def test_card_check(package, right, wrong, message):
    check_card(package, right)
    with pytest.raises(SystemExit, match=message):
        check_card(package, wrong)


def test_a_package_without_a_row_is_refused():
    with pytest.raises(SystemExit, match="sixth_kernel has no row"):
        check_card("sixth_kernel", H100)


def test_the_session_fails_without_a_gpu(run_python):
    result = run_python("-m", "nox", "-s", "gpu(fp8_index)", hide_gpu=True)
    assert result.returncode == 1
    assert "need an NVIDIA GPU of sm90, but torch sees no GPU" in result.stdout


def test_the_right_card_reaches_pytest_and_its_verdict_comes_back(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run_tests", "--suite", "fp8_index", "--matching-gpu", "--", "-k", "decode"])
    monkeypatch.setattr(run_tests, "visible_card", lambda: H100)
    with mock.patch.dict("os.environ"), mock.patch.object(pytest, "main", return_value=1) as started:
        assert run_tests.main() == 1
    (arguments,) = started.call_args.args
    assert {"--require-gpu", "testpaths=packages/fp8_index/tests"} <= set(arguments)
    assert arguments[-2:] == ["-k", "decode"]


@pytest.mark.parametrize(("gibibytes", "workers"), [(8, 1), (24, 2), (79, 6)])
def test_workers_fit_the_cards_memory(gibibytes, workers):
    pytest.importorskip("xdist")
    card = SimpleNamespace(total_memory=gibibytes << 30)
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_properties=lambda _: card):
        assert f"--maxprocesses={workers}" in run_tests.parallel_options()


def test_a_new_runner_gets_the_packages_that_it_suits(monkeypatch):
    monkeypatch.setattr(matrix, "RUNNERS", {"a100": (8, 0), "h100": (9, 0)})
    jobs = {(job["package"], job["runner"]) for job in matrix.gpu_jobs()}
    assert jobs == {(package, runner) for package in PACKAGES for runner in ("a100", "h100")} - {("fp8_index", "a100")}
    monkeypatch.setattr(matrix, "RUNNERS", {"a100": (8, 0)})
    with pytest.raises(SystemExit, match="fp8_index needs an NVIDIA GPU of sm90"):
        matrix.gpu_jobs()


def test_the_workflow_names_sessions_that_exist(run_python):
    outputs = dict(line.split("=", 1) for line in run_python("-S", "-m", "ci.matrix").stdout.splitlines())
    listed = run_python("-m", "nox", "--list").stdout
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    for name, jobs in outputs.items():
        steps = re.search(rf"^  {name}:\n((?:    .*\n)+)", workflow, re.MULTILINE)[1]
        sessions = re.findall(r'"(\w+\(.*?\))"', steps)
        assert sessions
        for job in json.loads(jobs):
            for session in sessions:
                assert re.sub(r"\$\{\{ matrix\.(\w+) }}", r"{\1}", session).format(**job) + " ->" in listed
    assert set(outputs) == {"gpu", "compiles"}


def test_every_job_has_a_timeout_and_only_switched_ones_need_a_runner():
    text = (ROOT / ".github/workflows/ci.yml").read_text().partition("\njobs:\n")[2]
    jobs = dict(re.findall(r"^  ([\w-]+):\n((?:    .*\n)+)", text, re.MULTILINE))
    assert "gpu" in jobs
    for name, job in jobs.items():
        assert "timeout-minutes:" in job, name
        assert ("self-hosted" in job) == ("vars.GPU_RUNNERS == 'true'" in job), name
