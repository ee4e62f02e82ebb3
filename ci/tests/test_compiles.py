"""Typical calls compile for the tuned GPU and for the one with the least shared memory, and the full check is whole."""

import pytest

from ci.layout import PACKAGES

WITHOUT_COMPILING = """
import sys, triton
from ci.compile_kernels import GPUS, compile_package
from rotary._rotate import tuning

triton.JITFunction.run = lambda *_, **__: None
for package in sys.argv[1:]:
    compile_package(package, list(GPUS), every_row=True)
tuning.HOPPER["unused"] = tuning.Tiles(1, 1, 1)
compile_package("rotary", list(GPUS), every_row=True)
"""

WITH_TOO_MANY_STAGES = """
from ci.compile_kernels import compile_package
from fp8_index._score import tuning

tuning.PORTABLE = tuning.PORTABLE._replace(keys=64, stages=33)
compile_package("fp8_index", ["sm89"], every_row=False)
"""


@pytest.mark.parametrize("gpu", ["sm86", "sm90"])
@pytest.mark.parametrize("package", PACKAGES)
def test_typical_calls_compile(run_python, package, gpu):
    result = run_python("-m", "ci.compile_kernels", package, gpu, hide_gpu=True)
    assert result.returncode == 0, result.stdout
    assert "registers" in result.stdout


def test_the_full_check_selects_every_row_and_notices_a_new_one(run_python):
    result = run_python("-c", WITHOUT_COMPILING, *PACKAGES, hide_gpu=True)
    assert result.stdout == "No call in ci/kernel_calls.py selects rotary._rotate.tuning.HOPPER['unused'].\n"


def test_overflowing_shared_memory_fails(run_python):
    result = run_python("-c", WITH_TOO_MANY_STAGES, hide_gpu=True)
    assert result.returncode == 1
    assert "out of resource: shared memory" in result.stdout
