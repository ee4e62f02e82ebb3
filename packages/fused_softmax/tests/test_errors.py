"""Bad arguments are refused by name."""

import pytest
import torch

from fused_softmax import fused_softmax


def zeros(*shape, **options):
    return lambda device: torch.zeros(shape, **{"device": device, **options})


def several(*makers):
    return lambda device: [make(device) for make in makers]


def call(device, backend, **changes):
    arguments = {"input": zeros(2, 3, 4, 7), **changes}
    arguments = {name: value(device) if callable(value) else value for name, value in arguments.items()}
    return fused_softmax(**arguments, backend=backend)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor, got list"),
        ({"input": zeros()}, ValueError, r"input must have shape .* got \[\]"),
        ({"input": zeros(7, dtype=torch.int32)}, TypeError, "input must have dtype .* got torch.int32"),
        ({"mask": True}, TypeError, "mask must be a tensor, got bool"),
        ({"mask": zeros(7, dtype=torch.complex64)}, TypeError, "mask must have dtype .* got torch.complex64"),
        ({"mask": zeros(7, device="meta")}, ValueError, "mask must be on .* got meta"),
        ({"mask": zeros()}, ValueError, r"mask must match .* got \[\]"),
        ({"mask": zeros(4, 7)}, ValueError, r"mask must match .* leading axes .*\[2, 3, 4, 7\], got \[4, 7\]"),
        ({"mask": zeros(2, 6)}, ValueError, r"mask must match .* got \[2, 6\]"),
        ({"mask": zeros(1, 2, 3, 4, 7)}, ValueError, r"mask must match .* got \[1, 2, 3, 4, 7\]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor or a sequence of tensors, got float"),
        ({"bias": [None]}, TypeError, r"bias\[0\] must be a tensor, got NoneType"),
        ({"bias": several(*[zeros(7)] * 3)}, ValueError, "at most two tensors, got 3"),
        ({"bias": zeros(7, dtype=torch.bool)}, TypeError, "bias must have dtype .* got torch.bool"),
        ({"bias": zeros(7, device="meta")}, ValueError, "bias must be on .* got meta"),
        ({"bias": zeros(1, 2, 3, 4, 7)}, ValueError, r"bias must broadcast .* got \[1, 2, 3, 4, 7\]"),
        ({"bias": several(zeros(7), zeros(2, 7))}, ValueError, r"bias\[1\] must broadcast .* got \[2, 7\]"),
        ({"scale": zeros()}, TypeError, "scale must be a Python number, got Tensor"),
        ({"out": zeros(2, 3, 4, 8)}, ValueError, r"out must have shape .* got \[2, 3, 4, 8\]"),
        ({"out": zeros(2, 3, 4, 7, dtype=torch.half)}, TypeError, "out must have dtype torch.float32"),
        ({"out": lambda device: torch.zeros(7, device=device).expand(2, 3, 4, 7)}, ValueError, "expanded"),
    ],
)
def test_refusals(device, backend, changes, error, message):
    with pytest.raises(error, match=message):
        call(device, backend, **changes)


def test_unknown_backend(device):
    with pytest.raises(ValueError, match=r"backend must be .* got 'cuda'"):
        call(device, "cuda")


@pytest.mark.parametrize("name", ["input", "bias"])
def test_only_the_reference_takes_float64(device, name):
    changes = {name: zeros(4, 7, dtype=torch.float64)}
    assert call(device, "reference", **changes).flatten()[0].item() == pytest.approx(1 / 7)
    with pytest.raises(TypeError, match=rf"{name} must have dtype .* got torch\.float64"):
        call(device, "triton", **changes)


def test_a_second_derivative_is_refused_rather_than_dropped(device):
    x = torch.randn(4, 7, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(fused_softmax(x, backend="triton"), x, x.detach(), create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (gradient + x).sum().backward()
