import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, reference
from forgetting_attn._attention import tuning
from kernel_shared import assert_close
from kernel_shared.testing import force_family, output_and_grads


@pytest.fixture(params=["portable", "pipelined"])
def kernels(request, device, monkeypatch):
    """Run the test with each family of kernels, and fail it unless that family, and no other, ran."""
    launched = force_family(request.param, tuning, device, monkeypatch)
    yield request.param
    assert launched, f"no {request.param} kernel ran"


@pytest.fixture
def nothing_is_brief(monkeypatch):
    """Make small calls run as large ones do: unsplit, and with the optimistic softmax."""
    monkeypatch.setattr("forgetting_attn._common.attention.config.BRIEF_PAIRS", 0)
    monkeypatch.setattr("forgetting_attn._attention.launch_splits.count_splits", lambda *_: 1)


@pytest.fixture
def make_inputs(device):
    def make(batch=1, keys=150, heads=(2, 1), sizes=(64, 64), dtype=torch.float16, queries=None, gates=(-0.02, 0)):
        shapes = [
            (keys if queries is None else queries, heads[0], sizes[0]),
            (keys, heads[1], sizes[0]),
            (keys, heads[1], sizes[1]),
        ]
        q, k, v = (torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes)
        return q, k, v, torch.empty(batch, keys, heads[0], device=device).uniform_(*gates)

    return make


@pytest.fixture
def check():
    """Compare the kernel's output and four gradients with the reference's in float64, and return them."""

    def compare(inputs, rms=None, atol=0.0, **options):
        q, _, v, _ = inputs
        grad = torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype)
        actual = output_and_grads(lambda *x: parallel_forgetting_attn(*x, **options, backend="triton"), inputs, grad)
        exact = [x.double() for x in inputs]
        expected = output_and_grads(lambda *x: reference.parallel_forgetting_attn(*x, **options), exact, grad)
        # The gate gradient is a sum of rounded terms that mostly cancel, whatever its own dtype.
        step = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2**-18}[q.dtype]
        for name, got, wanted, budget in zip(
            ("out", "dq", "dk", "dv", "dg"), actual, expected, rms or [step] * 4 + [2 * step], strict=True
        ):
            assert_close(got, wanted, rms=budget, atol=atol, name=name)
        return actual

    return compare
