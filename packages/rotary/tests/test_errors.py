"""Bad arguments are refused by name."""

import pytest
import torch

from rotary import apply_rotary_pos_emb


def zeros(*shape, **options):
    return lambda device: torch.zeros(*shape, **{"device": device, **options})


def call(device, backend, **changes):
    arguments = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 5, 2, 8), "cos": zeros(5, 8), "sin": zeros(5, 8), **changes}
    arguments = {name: value(device) if callable(value) else value for name, value in arguments.items()}
    return apply_rotary_pos_emb(**arguments, backend=backend)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": zeros(5, 8)}, ValueError, r"q must have shape .* got \[5, 8\]"),
        ({"q": zeros(2, 5, 4, 8, dtype=torch.int32)}, TypeError, "q must have dtype .* got torch.int32"),
        ({"k": zeros(2, 5, 2, 8, dtype=torch.half)}, TypeError, "k must have dtype torch.float32, got torch.float16"),
        ({"k": zeros(2, 6, 2, 8)}, ValueError, r"k must have shape .*\[2, 5, \*, 8\], got \[2, 6, 2, 8\]"),
        ({"cos": zeros(5, 8, device="meta")}, ValueError, "cos must be on .* got meta"),
        ({"sin": zeros(5, 4)}, ValueError, "sin must have cos's shape"),
        ({"cos": zeros(8), "sin": zeros(8)}, ValueError, "a row for each token"),
        ({"cos": zeros(9, 8), "sin": zeros(9, 8)}, ValueError, r"T = 5 .* got \[9, 8\]"),
        ({"cos": zeros(3, 5, 8), "sin": zeros(3, 5, 8)}, ValueError, r"B = 2 .* got \[3, 5, 8\]"),
        ({"cos": zeros(2, 5, 4, 8), "sin": zeros(2, 5, 4, 8)}, ValueError, r"got \[2, 5, 4, 8\]"),
        ({"cos": zeros(5, 7), "sin": zeros(5, 7)}, ValueError, "even width .* got 7"),
        ({"cos": zeros(5, 10), "sin": zeros(5, 10)}, ValueError, "at most D = 8, got 10"),
        ({"complex_mode": True}, ValueError, "at most D/2 = 4 wide, got 8"),
        ({"complex_mode": "yes"}, TypeError, "complex_mode must be a bool"),
        ({"q_embed": zeros(2, 5, 2, 8)}, ValueError, "q_embed must have shape"),
        ({"q_embed": lambda device: torch.zeros(8, device=device).expand(2, 5, 4, 8)}, ValueError, "expanded"),
        ({"k": None, "k_embed": zeros(2, 5, 2, 8)}, ValueError, "k_embed must be None"),
    ],
)
def test_refusals(device, backend, changes, error, message):
    with pytest.raises(error, match=message):
        call(device, backend, **changes)


def test_one_tensor_for_both_outputs(device, backend):
    out = torch.zeros(2, 5, 4, 8, device=device)
    with pytest.raises(ValueError, match="must be different tensors"):
        call(device, backend, k=zeros(2, 5, 4, 8), q_embed=out, k_embed=out)


def test_only_the_reference_takes_float64(device):
    changes = {"q": zeros(2, 5, 4, 8, dtype=torch.float64), "k": None}
    assert call(device, "reference", **changes)[0].dtype == torch.float64
    with pytest.raises(TypeError, match=r"q must have dtype .* got torch\.float64"):
        call(device, "triton", **changes)


def test_only_the_reference_differentiates_tables(device):
    changes = {"sin": zeros(5, 8, requires_grad=True)}
    assert call(device, "reference", **changes)[0].requires_grad
    with pytest.raises(ValueError, match="must not require a gradient"):
        call(device, "triton", **changes)
