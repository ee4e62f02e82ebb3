import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import force_family, forget_prepared_calls, output_and_grads, prefer_family
from padded_attn import padded_attention, reference
from padded_attn._attention import launch_pass, tuning


@pytest.fixture(params=["portable", "pipelined"])
def kernels(request, device, monkeypatch):
    """Run the test with each family of kernels, and fail it unless that family, and no other, ran."""
    launched = force_family(request.param, tuning, device, monkeypatch)
    yield request.param
    assert launched, f"no {request.param} kernel ran"


@pytest.fixture
def nothing_is_brief(monkeypatch, force_splits):
    """Make small calls run as large ones do: unsplit, with tile lists, claimed jobs and the optimistic softmax."""
    monkeypatch.setattr("padded_attn._common.attention.config.BRIEF_PAIRS", 0)
    force_splits(1)


@pytest.fixture
def force_splits(monkeypatch):
    def force(count):
        """The keys' kernel splits a head's queries only in whole multiples of the group."""

        def count_splits(name, problem, *_, **__):
            return count - count % problem.group if name == "backward_dkdv" and count > problem.group else count

        monkeypatch.setattr(launch_pass, "count_splits", count_splits)
        forget_prepared_calls()

    return force


@pytest.fixture
def force_fused_backward(device, monkeypatch):
    def force():
        prefer_family("pipelined", tuning, device, monkeypatch)
        monkeypatch.setattr(tuning, "select_backward_dkdv", lambda problem: tuning.FUSED_BACKWARD[problem.width])

    return force


@pytest.fixture
def make_inputs(device):
    def make(batch=1, keys=150, heads=(2, 1), sizes=(64, 64), dtype=torch.float16, queries=None):
        shapes = [
            (keys if queries is None else queries, heads[0], sizes[0]),
            (keys, heads[1], sizes[0]),
            (keys, heads[1], sizes[1]),
        ]
        return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]

    return make


@pytest.fixture
def make_mask(device):
    def make(length, *rows):
        """Each row is a list of the (start, stop) of its real tokens."""
        mask = torch.zeros(len(rows), length, dtype=torch.bool, device=device)
        for row, runs in zip(mask, rows, strict=True):
            for start, stop in runs:
                row[start:stop] = True
        return mask

    return make


@pytest.fixture
def check():
    """Compare the kernel's output and gradients with the reference's in float64, with NaN in every hidden token."""

    def compare(inputs, key_mask=None, atol=0.0, **options):
        q, k, v = inputs
        grad = torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype)
        exact = [x.double() for x in inputs]
        expected = output_and_grads(lambda *x: reference.padded_attention(*x, key_mask, **options), exact, grad)
        if key_mask is not None:
            k[key_mask == 0] = v[key_mask == 0] = torch.nan
        if (query_mask := options.get("query_mask")) is not None:
            q[query_mask == 0] = grad[query_mask == 0] = torch.nan
        actual = output_and_grads(lambda *x: padded_attention(*x, key_mask, **options, backend="triton"), inputs, grad)
        for name, got, wanted in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
            assert_close(got, wanted, atol=atol, name=name)
        for got, mask in zip(actual, (query_mask, query_mask, key_mask, key_mask), strict=True):
            assert mask is None or not got[mask == 0].any()
        return actual

    return compare
