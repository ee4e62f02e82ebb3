"""Under each of PyTorch's transforms, a call matches the reference or is refused by name."""

import pytest
import torch

from kernel_shared import transforms
from kernel_shared.transforms import assert_matches_reference, assert_refused
from padded_attn import padded_attention

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS


@pytest.fixture
def x(device):
    return torch.randn(1, 5, 1, 16, device=device)


def attend(x, backend):
    real = torch.arange(5, device=x.device)[None] != 2
    out, lse = padded_attention(x, x.sin(), x.cos(), real, return_lse=True, backend=backend)
    return out + lse[..., None]


@pytest.mark.parametrize("mode", transforms.FORWARD_MODES)
def test_forward_mode_is_refused(x, mode):
    assert_refused(mode, attend, x, "no forward-mode derivative")


@pytest.mark.parametrize("mode", [*transforms.REVERSE_MODES, transforms.batched_gradients])
def test_gradients_match_the_reference(x, mode):
    assert_matches_reference(mode, attend, x)


def test_a_second_derivative_is_refused(x):
    assert_refused(transforms.grad_of_grad, attend, x, "no second derivative")
