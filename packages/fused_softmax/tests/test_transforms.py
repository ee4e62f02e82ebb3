"""Under each of PyTorch's transforms, a call matches the reference or is refused by name."""

import pytest
import torch

from fused_softmax import fused_softmax
from kernel_shared import transforms
from kernel_shared.transforms import assert_matches_reference, assert_refused

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 16, device=device)


def softmax(x, backend):
    return fused_softmax(x, None, x[:1].sin(), backend=backend)


def in_place(x, backend):
    x = x.clone()
    fused_softmax(x, out=x, backend=backend)
    return x


@pytest.mark.parametrize("mode", [*transforms.FORWARD_MODES, transforms.compiled_jvp])
def test_forward_mode_is_refused(x, mode):
    assert_refused(mode, softmax, x, "no forward-mode derivative")


@pytest.mark.parametrize("mode", [*transforms.REVERSE_MODES, transforms.compiled_grad])
def test_gradients_match_the_reference(x, mode):
    assert_matches_reference(mode, softmax, x)


def test_a_second_derivative_is_refused(x):
    assert_refused(transforms.grad_of_grad, softmax, x, "no second derivative")


def test_in_place(x):
    assert_refused(transforms.jvp, in_place, x, "no forward-mode derivative")
    assert_matches_reference(transforms.vmap_of_grad, in_place, x)


def test_batched_gradients_are_refused(x):
    assert_refused(transforms.batched_gradients, softmax, x, "is_grads_batched")


def test_an_empty_batch_of_gradients_is_refused(x):
    pull_back = torch.func.vjp(fused_softmax, x)[1]
    with pytest.raises(NotImplementedError, match="empty axis; pass backend='reference'"):
        torch.vmap(pull_back)(x.new_empty(0, *x.shape))


def test_a_tangent_of_the_mask_has_no_effect(x):
    def masked(x, backend):
        return x * fused_softmax(x.detach(), x.relu(), backend=backend)

    assert_matches_reference(transforms.dual_tensor, masked, x)


def test_an_exported_graph_refuses_tangents_too(x):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        transforms.jvp(transforms.exported(fused_softmax, x).module(), x)
