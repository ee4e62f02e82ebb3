"""The plugin never lets a run without a GPU pass for one with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernel_shared

SAMPLE = """
import os
import pytest

def test_interpreted(device):
    assert (device.type, os.environ["TRITON_INTERPRET"]) == ("cpu", "1")

@pytest.mark.gpu
def test_at_full_size():
    raise AssertionError("ran without a GPU")
"""


@pytest.fixture
def run_without_gpu(tmp_path):
    def run(*options):
        (tmp_path / "test_sample.py").write_text(SAMPLE)
        paths = os.pathsep.join([str(Path(kernel_shared.__file__).parents[1]), *filter(None, sys.path)])
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTHONPATH": paths}
        command = [sys.executable, "-m", "pytest", "-p", "kernel_shared.pytest_plugin", *options]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def test_without_a_gpu_it_interprets_and_says_so(run_without_gpu):
    result = run_without_gpu()
    assert result.returncode == pytest.ExitCode.OK, result.stdout + result.stderr
    assert "kernels run on: Triton's interpreter" in result.stdout
    assert "1 passed, 1 skipped" in result.stdout


def test_require_gpu_fails_rather_than_skips(run_without_gpu):
    result = run_without_gpu("--require-gpu")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "torch sees no GPU" in result.stderr
    assert "passed" not in result.stdout


def test_fresh_memory_is_poisoned(device):
    assert torch.empty(64, device=device).isnan().all()
    assert (torch.empty(64, dtype=torch.int32, device=device) == 2**31 - 1).all()
