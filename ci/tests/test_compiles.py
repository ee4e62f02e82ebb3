"""The kernels compile for the tuned GPU, and for the one with the least shared memory."""

import pytest

from ci.layout import PACKAGES


@pytest.mark.parametrize("gpu", ["sm86", "sm90"])
@pytest.mark.parametrize("package", PACKAGES)
def test_typical_calls_compile(run_python, package, gpu):
    result = run_python("-m", "ci.compile_kernels", package, gpu, hide_gpu=True)
    assert result.returncode == 0, result.stdout
    assert "registers" in result.stdout
