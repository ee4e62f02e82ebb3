"""The demo covers every package, owns up to the interpreter, and stops at a wrong result."""

from ci.layout import PACKAGES, ROOT

WITH_A_BROKEN_KERNEL = """
import runpy
import forgetting_attn

right = forgetting_attn.parallel_forgetting_attn
forgetting_attn.parallel_forgetting_attn = lambda *inputs, backend: (
    right(*inputs, backend=backend) * (1.05 if backend == "triton" else 1)
)
runpy.run_path("examples/demo.py", run_name="__main__")
"""


def test_without_a_gpu(run_python):
    result = run_python(ROOT / "examples" / "demo.py", hide_gpu=True)
    assert result.returncode == 0, result.stdout
    assert "say nothing about speed on a GPU" in result.stdout
    assert set(PACKAGES) <= {line.partition(" ")[0] for line in result.stdout.splitlines()}


def test_a_wrong_result_fails(run_python):
    result = run_python("-c", WITH_A_BROKEN_KERNEL, hide_gpu=True)
    assert result.returncode == 1
    assert "WRONG RESULT from forgetting_attn" in result.stdout
