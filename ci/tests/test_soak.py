"""The soak reaches every kernel, and notices a single wrong bit."""

import pytest
import torch

from ci.layout import PACKAGES
from ci.memcheck import kernel_names
from ci.soak import count_differing

WITHOUT_RUNNING = """
import importlib, pytest, sys, triton
from unittest import mock
from ci.soak_cases import CASES
from kernel_shared.compile_only import compiling_for
from kernel_shared.testing import watch_launches

triton.JITFunction.run = lambda *_, **__: mock.MagicMock()
watch_launches(lambda kernel: print(package, kernel), pytest.MonkeyPatch())
for package in sys.argv[1:]:
    with compiling_for("sm90", importlib.import_module(package)):
        for prepare in CASES[package].values():
            prepare()()
"""


def test_the_cases_launch_every_kernel(run_python):
    result = run_python("-c", WITHOUT_RUNNING, *PACKAGES, hide_gpu=True)
    kernels = {f"{package} {kernel}" for package in PACKAGES for kernel in kernel_names(package, hopper=True)}
    assert set(result.stdout.splitlines()) == kernels


def test_the_session_fails_without_a_gpu(run_python):
    result = run_python("-m", "nox", "-s", "soak(rotary)", hide_gpu=True)
    assert result.returncode == 1
    assert "torch sees no GPU" in result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("cold", [False, True])
def test_each_run_with_one_bit_changed_is_counted(device, cold):
    calls = torch.zeros((), device=device)

    def call():
        zero = torch.where(calls.add_(1) % 100 == 0, -0.0, 0.0)
        return torch.full((9,), torch.nan, device=device), zero.expand(9).clone()

    assert count_differing(call, 300, cold=cold) == 3


@pytest.mark.gpu
def test_a_result_that_is_left_unwritten_is_counted(device):
    result = torch.ones(9, device=device)
    assert count_differing(lambda: result, 5, cold=False) == 4  # Only the first run finds the ones.
