"""Typical calls compile for the tuned GPU and for the one with the least shared memory, and the full check is whole."""

import pytest

from ci.layout import PACKAGES

WITHOUT_COMPILING = """
import sys, triton
from unittest import mock
from ci.compile_kernels import GPUS, compile_package
from rotary._rotate import tuning

class ForgetfulKernel(mock.MagicMock):
    def __call__(self, *_, **__):  # A mock would keep every launch's tensors, which is more than a machine holds.
        return self.return_value

kernel = ForgetfulKernel()
triton.JITFunction.run = lambda *_, **__: kernel
for package in sys.argv[1:]:
    compile_package(package, list(GPUS), every_row=True)
tuning.HOPPER["unused"] = tuning.Tiles(1, 1, 1)
compile_package("rotary", list(GPUS), every_row=True)
"""

AFTER_A_FIRST_CALL = """
import importlib, sys, threading, time, torch, triton
from unittest import mock
from kernel_shared.compile_only import compiling_for

PACKED = "packed" in sys.argv
loading_threads = set()

def compile_nothing(source, **_):
    compiles.append((source.name, threading.current_thread()))
    source.make_ir()
    time.sleep(0.1)
    kernel = mock.MagicMock()
    kernel.__getitem__.side_effect = lambda _: loading_threads.add(threading.current_thread()) or mock.MagicMock()
    return kernel

def train(name, tokens, size):
    batch = 1 if PACKED else 2
    q, k = (torch.empty(batch, tokens, heads, size, dtype=torch.bfloat16, requires_grad=True) for heads in (6, 3))
    if name == "padded_attn":
        out = package.padded_attention(q, k, k, torch.empty(2, tokens, dtype=torch.bool), causal=True)
    else:
        # Rows with few sequences and crowded ones take turns. The first call has few.
        cu_seqlens = torch.empty(3 + tokens % 2 * 100, dtype=torch.int32) if PACKED else None
        out = package.parallel_forgetting_attn(q, k, k, torch.empty(batch, tokens, 6), cu_seqlens=cu_seqlens)
    out.sum().backward()

from triton.experimental.gluon._runtime import GluonASTSource
triton.compiler.ASTSource.make_ir = GluonASTSource.make_ir = lambda _: None
triton.compiler.compile, package = compile_nothing, importlib.import_module(sys.argv[1])
for gpu, size in (("sm90", 64), ("sm90", 128), ("sm86", 128)):
    with compiling_for(gpu, package):
        compiles = []
        train(sys.argv[1], 512, size)
        assert len({thread for _, thread in compiles}) > 3, compiles
        compiles = []
        for tokens in (*range(2, 300, 5), 64, 128, 256, 1024, 1025, 5000):
            train(sys.argv[1], tokens, size)
            assert not compiles, (gpu, size, tokens, compiles)
assert loading_threads == {threading.main_thread()}, "kernels that load side by side can swap their launchers"
"""

WITH_FAULTS = """
import threading, pytest, torch, triton, rotary
from unittest import mock
from kernel_shared.compile_only import compiling_for

def rotate(size):
    x = torch.empty(8, 2, size)
    rotary.apply_rotary_pos_emb(x, x, x[:, 0], x[:, 0])

def after_the_main_thread():
    threading.main_thread().join()
    with compiling_for("sm86", rotary) as usage:
        rotate(64)
    print("late", len(usage))

with compiling_for("sm86", rotary) as usage:
    driver = triton.runtime.driver.active
    for size, (owner, name) in ((16, (triton.compiler, "compile")), (32, (driver, "load_binary"))):
        with mock.patch.object(owner, name, side_effect=OSError("full")), pytest.raises(OSError, match="full"):
            rotate(size)
        rotate(size)
    assert len(usage) == 2
threading.Thread(target=after_the_main_thread).start()
"""

ON_TWO_THREADS = """
import time, torch, triton, fused_softmax, rotary
from concurrent.futures import ThreadPoolExecutor
from kernel_shared.compile_only import compiling_for

def import_launcher(*_):
    importing.append(None)
    time.sleep(1)
    at_once.append(len(importing))
    importing.pop()
    return lambda *_: None

importing, at_once, x = [], [], torch.empty(8, 2, 16)
with compiling_for("sm86", rotary), compiling_for("sm86", fused_softmax), ThreadPoolExecutor() as threads:
    triton.runtime.driver.active.launcher_cls = import_launcher
    rotation = threads.submit(rotary.apply_rotary_pos_emb, x, x, x[:, 0], x[:, 0])
    fused_softmax.fused_softmax(x)
    rotation.result()
print(at_once)
"""

WITH_TOO_MANY_STAGES = """
from ci.compile_kernels import compile_package
from fp8_index._score import tuning

tuning.PORTABLE = tuning.PORTABLE._replace(keys=64, stages=33)
compile_package("fp8_index", ["sm89"], every_row=False)
"""

WITH_A_CARRIED_BOUND = """
import torch, rotary
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from kernel_shared.compile_only import compiling_for

@gluon.jit
def kernel(counts, out, rows):
    count = gl.load(counts)
    for row in range(rows):
        for index in range(count):
            gl.store(out + index, row)
        count = gl.load(counts + row + 1)

with compiling_for("sm90", rotary):
    ttgir = kernel[1,](*torch.zeros(2, 8, dtype=torch.int32), 5).asm["ttgir"]
print("carried" if "iter_args" in ttgir else "dropped without a word")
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


@pytest.mark.parametrize("call", ["forgetting_attn", "forgetting_attn packed", "padded_attn"])
def test_a_first_call_compiles_side_by_side_and_for_every_length(run_python, call):
    result = run_python("-c", AFTER_A_FIRST_CALL, *call.split(), hide_gpu=True)
    assert result.returncode == 0, result.stdout


def test_a_failed_compile_is_reported_and_tried_again_and_a_late_thread_compiles(run_python):
    assert run_python("-c", WITH_FAULTS, hide_gpu=True).stdout.endswith("late 1\n")


def test_first_calls_on_two_threads_never_import_launchers_at_once(run_python):
    assert run_python("-c", ON_TWO_THREADS, hide_gpu=True).stdout.endswith("[1, 1, 1, 1]\n")


def test_overflowing_shared_memory_fails(run_python):
    result = run_python("-c", WITH_TOO_MANY_STAGES, hide_gpu=True)
    assert result.returncode == 1
    assert "out of resource: shared memory" in result.stdout


def test_a_loop_carries_its_inner_loops_bound_or_the_check_fails(run_python, tmp_path):
    (script := tmp_path / "kernel.py").write_text(WITH_A_CARRIED_BOUND)
    output = run_python(str(script), hide_gpu=True).stdout
    assert output.endswith(
        ("carried\n", "dropped 1 of the values that the loops of kernel.ttgir carry; see loops.py\n")
    )
