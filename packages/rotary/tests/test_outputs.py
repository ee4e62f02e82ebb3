"""Only the tensors that the caller names as outputs are written."""

import pytest
import torch

from kernel_shared.testing import assert_same_bits, output_and_grads, recorded_preparations
from rotary import apply_rotary_pos_emb, reference


@pytest.fixture
def tables(device):
    return tuple(torch.randn(2, 5, 64, device=device))


@pytest.mark.parametrize("k_heads", [1, 4])
def test_inputs_and_incoming_gradients_are_unchanged(device, tables, k_heads):
    q, k = (torch.randn(5, heads, 64, device=device, requires_grad=True) for heads in (4, k_heads))
    grads = (torch.randn_like(q), torch.randn_like(k))
    before = [tensor.detach().clone() for tensor in (q, k, *tables, *grads)]
    torch.autograd.backward(apply_rotary_pos_emb(q, k, *tables), grads)
    assert_same_bits([q, k, *tables, *grads], before)


def test_in_place_on_a_slice_of_the_features(device, backend, tables):
    buffer = torch.randn(5, 4, 192, device=device)
    expected = buffer.clone()
    expected[..., 128:] = reference.apply_rotary_pos_emb(buffer[..., 128:].clone(), None, *tables)[0]
    q = buffer[..., 128:]
    assert apply_rotary_pos_emb(q, None, *tables, q_embed=q, backend=backend)[0] is q
    assert_same_bits(buffer, expected)


def test_fused_projection_is_rotated_where_it_lies(device, tables):
    qkv = torch.randn(2, 5, 8, 64, device=device)
    q, k, v = qkv.split([4, 2, 2], -2)
    expected = torch.cat((*reference.apply_rotary_pos_emb(q, k, *tables), v), -2)
    with recorded_preparations() as prepared:
        apply_rotary_pos_emb(q, k, *tables, q, k)
    assert_same_bits(qkv, expected)
    (recorder,) = prepared
    (launch,) = recorder.steps
    # The kernel's outputs are the fifth and sixth arguments of the call, and nothing is allocated.
    assert [recorder.locate(out) for out in launch.arguments[2:4]] == [(4, 0), (5, 0)]
    assert all(buffer is None for buffer in recorder.buffers[6:])


@pytest.mark.parametrize("overlap", ["swapped", "k inside q", "shifted"])
def test_outputs_that_overlap_inputs(device, backend, tables, overlap):
    buffer = torch.randn(6, 4, 64, device=device)
    q, k = buffer[:5], torch.randn(5, 4, 64, device=device)
    k, q_embed, k_embed = {"swapped": (k, k, q), "k inside q": (q[:, 1:3], q, None), "shifted": (k, buffer[1:], None)}[
        overlap
    ]
    expected = reference.apply_rotary_pos_emb(q, k, *tables)
    assert_same_bits(apply_rotary_pos_emb(q, k, *tables, q_embed, k_embed, backend=backend), expected)


def test_gradient_through_an_in_place_call(device, tables):
    x, grad = torch.randn(2, 5, 4, 64, device=device)

    def run(backend):
        def in_place(x):
            q = x * 2
            apply_rotary_pos_emb(q, None, *tables, q, backend=backend)
            return q

        return output_and_grads(in_place, [x], grad)

    assert_same_bits(run("triton"), run("reference"))


def test_autograd_notices_that_a_saved_tensor_was_rotated(device, tables):
    q = torch.randn(5, 4, 64, device=device)
    loss = (q * torch.ones_like(q, requires_grad=True)).sum()
    apply_rotary_pos_emb(q, None, *tables, q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
