"""Some kernels start before the one ahead of them has ended, so one that did not wait would read stale memory."""

import ast

import pytest

from ci.layout import source_folder

ATTENTION = ["_attention/kernels/*.py", "_decode/kernels/*.py", "_common/attention/**/*.py"]
EARLY = {
    "forgetting_attn": ATTENTION,
    "padded_attn": ATTENTION,
    "fp8_index": ["_sparse/kernels/forward*.py", "_sparse/kernels/combine.py", "_topk/kernels/filtered_topk.py"],
}
SET_UP_ONLY = {
    "Pattern",
    "Pool",
    "Requests",
    "Sizes",
    "Sources",
    "_Sources",
    "_Destination",
    "ForwardOperands",
    "DqOperands",
    "DkdvOperands",
}
SET_UP_ONLY |= {"make_queues", "make_ordered_dq", "tl.static_assert", "gl.static_assert"}
FP8_INDEX_SET_UP = {"Work", "make_weights", "make_heads", "make_keys", "tl.program_id", "tl.cdiv"}
FP8_INDEX_SET_UP |= {"(tl.program_id(0) // segments).to", "tl.program_id(0).to"}
# These read only the caller's lengths, which the decoding kernel ahead has already waited for.
SCHEDULING = {"share_out", "pick", "tl.program_id", "tl.arange", "tl.where"}


@pytest.mark.parametrize("package", EARLY)
def test_every_kernel_waits_before_it_does_anything_else(package):
    folder = source_folder(package)
    files = [file for pattern in EARLY[package] for file in folder.glob(pattern)]
    functions = [
        node for file in files for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef)
    ]
    kernels = [each for each in functions if each.name.endswith(("_kernel", "_kernel_sm90"))]
    assert len(kernels) >= (5 if package == "fp8_index" else 11)
    for kernel in kernels:
        wait = [ast.unparse(line) for line in kernel.body].index("await_earlier_kernels()")
        calls = [node for line in kernel.body[:wait] for node in ast.walk(line) if isinstance(node, ast.Call)]
        allowed = SET_UP_ONLY | (SCHEDULING if kernel.name == "merge_kernel" else set())
        allowed |= FP8_INDEX_SET_UP if package == "fp8_index" else set()
        assert {ast.unparse(call.func) for call in calls} <= allowed, kernel.name
