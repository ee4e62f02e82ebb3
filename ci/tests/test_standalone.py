"""Each package stands alone: no sibling, no shared code, no Triton and no GPU until a kernel is launched."""

import ast

import pytest

from ci.layout import PACKAGES, source_folder

CALLS = {
    "forgetting_attn": "parallel_forgetting_attn(x, x, x, -x[..., 0], backend=backend)",
    "fp8_index": (
        "fp8_index(x[0].to(fp8), x[0, ..., 0], x[:, :, 0].to(fp8), x[:, :, 0, 0], "
        "torch.tensor([0, 16]), torch.tensor([16]), torch.tensor([[0]]), backend=backend)"
    ),
    "fused_softmax": "fused_softmax(x, backend=backend)",
    "padded_attn": "padded_attention(x, x, x, torch.ones(1, 16, dtype=torch.bool), backend=backend)",
    "rotary": "apply_rotary_pos_emb(x, x, x[0, :, 0], x[0, :, 1], backend=backend)[0]",
}

WITHOUT_TRITON = """
import os, sys
sys.modules.update(dict.fromkeys({blocked}))  # An entry of None makes the import fail.
import pytest, torch
from {package} import *

x, fp8 = torch.rand(1, 16, 2, 32), torch.float8_e4m3fn
call = lambda backend: {call}
assert call(None).isfinite().all() and call(None).equal(call("reference"))
os.environ["TRITON_INTERPRET"] = "1"
with pytest.raises(ImportError, match="needs Triton, which is not installed"):
    call("triton")
"""

WITH_A_TRIPWIRE = """
import importlib, sys
import torch

def trip(*_):
    raise SystemExit(f"importing {package} asked about a GPU")

for name in ("_lazy_init", "is_available", "device_count", "current_device", "get_device_properties"):
    setattr(torch.cuda, name, trip)
by_torch = set(sys.modules)  # torch imports the core of torch.distributed itself.
for package in sys.argv[1:]:
    importlib.import_module(package)
    assert not torch.cuda.is_initialized(), f"importing {package} initialised CUDA"
    assert "triton" not in sys.modules, f"importing {package} imported Triton"
    assert not [name for name in set(sys.modules) - by_torch if name.startswith("torch.distributed")], package
"""


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_runs_without_triton_or_the_other_packages(run_python, package):
    blocked = sorted({"triton", "kernel_shared", *PACKAGES} - {package})
    result = run_python("-c", WITHOUT_TRITON.format(blocked=blocked, package=package, call=CALLS[package]))
    assert result.returncode == 0, result.stdout


def test_importing_touches_neither_a_gpu_nor_triton_nor_dtensor(run_python):
    result = run_python("-c", WITH_A_TRIPWIRE, *PACKAGES)
    assert result.returncode == 0, result.stdout


def tied_imports(source, depth):
    """The imports that would break in a renamed copy of a file that lies `depth` levels inside its package."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            absolute = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            absolute = [] if node.level else [node.module]
        else:
            continue
        in_repository = any(name.partition(".")[0] in ("ci", "kernel_shared", *PACKAGES) for name in absolute)
        if in_repository or getattr(node, "level", 0) > depth:
            yield ast.unparse(node)


def test_tied_imports_are_recognised():
    tied = ["import rotary.api", "from kernel_shared import gpu_ms", "from ...rotary import api"]
    free = ["import torch", "from .. import api", "from .rotary import rotate"]
    assert list(tied_imports("\n".join(tied + free), depth=2)) == tied


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_are_relative_and_stay_inside_the_package(package):
    files = {path.relative_to(source_folder(package)): path for path in source_folder(package).rglob("*.py")}
    assert files
    tied = [
        f"{name}: {line}" for name, path in files.items() for line in tied_imports(path.read_text(), len(name.parts))
    ]
    assert not tied
