"""The memory check knows every kernel, and notices a stray read."""

import pytest

from ci.memcheck import kernel_names, sanitized

READER = """
import sys, torch, triton, triton.language as tl

@triton.jit
def read_kernel(x, index):
    tl.store(x, tl.load(x + index))

read_kernel[(1,)](torch.zeros(10, device="cuda"), int(sys.argv[1]))
torch.cuda.synchronize()
"""


def test_hopper_kernels_are_expected_only_on_hopper():
    plain = [
        "tile_lists",
        "forward",
        "combine",
        "correct_delta",
        "backward_dq",
        "backward_dkdv",
        "sum_splits",
        "decode",
        "merge",
        "append",
    ]
    for_options = ["summarize_ids", "table_from_ids", "tables_from_boundaries", "grad_bias", "grad_sinks"]
    anywhere = {f"{name}_kernel" for name in plain + for_options}
    assert kernel_names("padded_attn", hopper=False) == anywhere
    assert kernel_names("padded_attn", hopper=True) > anywhere | {"forward_kernel_sm90"}


@pytest.mark.gpu
@pytest.mark.parametrize(("index", "status"), [(9, 0), (10, 1)])
def test_one_element_past_the_end_fails(tmp_path, index, status):
    (tmp_path / "reader.py").write_text(READER)
    try:
        assert sanitized([str(tmp_path / "reader.py"), str(index)]) == status
    except SystemExit as error:
        pytest.skip(str(error))
