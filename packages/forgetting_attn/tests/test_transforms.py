"""Under each of PyTorch's transforms, a call matches the reference or is refused by name."""

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn
from kernel_shared import transforms
from kernel_shared.transforms import assert_matches_reference, assert_refused

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS


@pytest.fixture
def x(device):
    return torch.randn(1, 5, 1, 16, device=device)


def attend(x, backend):
    return parallel_forgetting_attn(x, x.sin(), x.cos(), -x[..., 0].sigmoid(), backend=backend)


@pytest.mark.parametrize("mode", transforms.FORWARD_MODES)
def test_forward_mode_is_refused(x, mode):
    assert_refused(mode, attend, x, "no forward-mode derivative")


@pytest.mark.parametrize("mode", [*transforms.REVERSE_MODES, transforms.batched_gradients])
def test_gradients_match_the_reference(x, mode):
    assert_matches_reference(mode, attend, x)


def test_a_second_derivative_is_refused(x):
    assert_refused(transforms.grad_of_grad, attend, x, "no second derivative")
