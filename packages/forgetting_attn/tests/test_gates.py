"""Gates that break a careless sum."""

import math

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, reference
from kernel_shared import assert_close


@pytest.mark.parametrize("cut", [-math.inf, -1e8])
def test_a_cut_is_exact(device, backend, cut):
    zeros = torch.zeros(1, 4, 1, 1, device=device)
    g = torch.tensor([math.log(0.5), cut, math.log(0.5), math.log(0.5)], device=device).view(1, 4, 1)
    out = parallel_forgetting_attn(zeros, zeros, torch.arange(4.0, device=device).view_as(zeros), g, backend=backend)
    assert out.flatten().tolist() == pytest.approx([0, 1, 5 / 3, 17 / 7], abs=1e-6)


@pytest.mark.parametrize("cut", [-math.inf, -1e8, -6e4, -300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("kernels")
def test_cuts_anywhere(make_inputs, check, cut, dtype):
    q, k, v, g = make_inputs(keys=400, heads=(1, 1), dtype=dtype)
    g[:, [0, 3, 127, 128, 200, 201, 290]] = cut
    check((q, k, v, g), prune_tol=0)


def test_cuts_keep_float32_accuracy(make_inputs, check):
    q, k, v, g = make_inputs(keys=200, heads=(1, 1), dtype=torch.float32)
    g[:, 5:40] = g[:, 150] = -math.inf
    check((q, k, v, g))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("kernels")
def test_every_gate_cuts(make_inputs, dtype):
    q, k, v, g = make_inputs(keys=400, heads=(1, 1), dtype=dtype)
    assert_close(parallel_forgetting_attn(q, k, v, g.fill_(-math.inf), prune_tol=0), v.double())


def test_weak_decay_across_tiles(make_inputs, check):
    q, k, v, g = make_inputs(keys=300, heads=(1, 1), dtype=torch.float32)
    check((q, k, v, g.fill_(-0.005)))


@pytest.mark.parametrize("gates", [(0, 0.05), (-1, 1), (0, 2)])
@pytest.mark.usefixtures("kernels")
def test_positive_gates(make_inputs, check, gates):
    # Growing gates put nearly all weight on the first keys, so the gate gradient is a small difference of large sums.
    check(make_inputs(keys=400, heads=(1, 1), dtype=torch.bfloat16, gates=gates))


@pytest.mark.usefixtures("kernels")
def test_steadily_positive_gates(device, make_inputs, check):
    """Only the first few gates have a gradient, and the errors of all later rows add up on the others."""
    check(make_inputs(keys=1025 if device.type == "cuda" else 300, heads=(1, 1), dtype=torch.bfloat16, gates=(1, 1)))


@pytest.mark.parametrize("gates", [(0, 0.05), (-1, 1)])
def test_positive_gates_in_float32(make_inputs, check, gates):
    check(make_inputs(keys=200, heads=(1, 1), dtype=torch.float32, gates=gates), rms=[2**-17] * 4 + [2**-15])


def test_bf16_gates_are_summed_in_higher_precision(device, backend):
    zeros = torch.zeros(1, 2048, 1, 1, device=device, dtype=torch.bfloat16)
    v = (torch.arange(2048, device=device) % 2).to(zeros).view_as(zeros)
    out = parallel_forgetting_attn(zeros[:, -1:], zeros, v, zeros[..., 0] - 0.5, backend=backend)
    assert out.item() == pytest.approx(0.6225, abs=2**-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_gate_dtypes(make_inputs, check, dtype):
    q, k, v, g = make_inputs(keys=40, dtype=torch.bfloat16)
    assert check((q, k, v, g.to(dtype)))[4].dtype == dtype


@pytest.mark.usefixtures("kernels")
def test_a_nan_gate_is_not_taken_for_a_cut(make_inputs):
    q, k, v, g = make_inputs(keys=400, heads=(1, 1), gates=(-2, -1))
    g[:, 100] = math.nan
    out = parallel_forgetting_attn(q, k, v, g)
    assert out[:, :100].isfinite().all() and out[:, 100:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("gates", [(-0.001, 0), (-0.1, -0.01)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("kernels")
def test_accuracy_at_131072_tokens(make_inputs, gates, dtype):
    """Sampled rows carry all of the incoming gradient, so that float64 can afford every gradient too."""
    inputs = [x.requires_grad_() for x in make_inputs(1, 131072, (2, 2), dtype=dtype, gates=gates)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    stops = [64, 4100, 65536, 100_001, 131072]
    out = parallel_forgetting_attn(*inputs)
    actual = torch.cat([out[:, stop - 64 : stop] for stop in stops], 1)
    q, k, v, g = exact
    expected = torch.cat(
        [
            reference.parallel_forgetting_attn(q[:, stop - 64 : stop], k[:, :stop], v[:, :stop], g[:, :stop])
            for stop in stops
        ],
        1,
    )
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    budget = 2 * torch.finfo(dtype).eps
    for got, wanted in zip(
        torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    ):
        assert_close(got.flatten(), wanted.flatten(), rms=budget)
