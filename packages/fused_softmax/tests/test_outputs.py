"""Only the tensor that the caller names as the output is written, and nothing needless is allocated."""

import pytest
import torch

from fused_softmax import fused_softmax, reference
from fused_softmax._softmax import tuning
from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads, peak_bytes, recorded_preparations


def random_inputs(device, width=7):
    x, bias = (torch.randn(count, 4, width, device=device) for count in (3, 1))
    return x, torch.rand(3, width, device=device) > 0.3, bias


def exact(x, mask, bias):
    return reference.fused_softmax(x.double(), mask, bias.double())


def test_inputs_and_incoming_gradients_are_unchanged(device):
    x, mask, bias = random_inputs(device)
    grad = torch.randn_like(x)
    before = [tensor.clone() for tensor in (x, mask, bias, grad)]
    output_and_grads(lambda x, bias: fused_softmax(x, mask, bias), (x, bias), grad)
    assert_same_bits([x, mask, bias, grad], before)


@pytest.mark.parametrize("width", [7, 132, tuning.LONGEST_HELD_ROW + 1])
def test_in_place_on_a_slice(device, backend, width):
    buffer, mask, bias = random_inputs(device, width + 4)
    x, mask, bias = buffer[..., :width], mask[..., :width], bias[..., :width]
    expected, rest = exact(x, mask, bias), buffer[..., width:].clone()
    assert fused_softmax(x, mask, bias, out=x, backend=backend) is x
    assert_close(x, expected)
    assert_same_bits(buffer[..., width:], rest)


def test_in_place_needs_no_temporary(device, launches):
    x, mask, bias = random_inputs(device)
    with recorded_preparations() as prepared:
        fused_softmax(x, mask, bias, out=x)
    ((source, target, *_),), (recorder,) = launches, prepared
    assert source == target == x.data_ptr()
    assert len(recorder.buffers) == len([x, mask, bias, None, x])


def test_transposed_output(device, backend):
    x, mask, bias = random_inputs(device)
    out = x.new_empty(7, 4, 3).permute(2, 1, 0)
    assert fused_softmax(x, mask, bias, out=out, backend=backend) is out
    assert_close(out, exact(x, mask, bias))


@pytest.mark.parametrize("overlap", ["shifted input", "bias"])
def test_an_output_that_overlaps_an_input(device, backend, overlap):
    _, mask, bias = random_inputs(device)
    buffer = torch.randn(4, 4, 7, device=device)
    x, out = buffer[:3], buffer[1:]
    if overlap == "bias":
        x, bias = x.clone(), out[:1]
    expected = exact(x, mask, bias)
    assert_close(fused_softmax(x, mask, bias, out=out, backend=backend), expected)


def test_gradient_through_an_in_place_call(device, backend):
    x, mask, bias = random_inputs(device)

    def in_place(x, bias):
        logits = x * 2
        fused_softmax(logits, mask, bias, out=logits, backend=backend)
        return logits

    expected = output_and_grads(lambda x, bias: exact(x * 2, mask, bias), (x, bias), x)
    for got, wanted in zip(output_and_grads(in_place, (x, bias), x), expected, strict=True):
        assert_close(got, wanted)


def test_autograd_notices_that_a_saved_tensor_was_overwritten(device):
    x, mask, bias = random_inputs(device)
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    fused_softmax(x, mask, bias, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_share_no_memory(device):
    x, *biases = inputs = torch.randn(3, 4, 7, device=device).unbind()
    results = output_and_grads(lambda x, *biases: fused_softmax(x, None, biases), (x, *biases), x)
    assert len({tensor.data_ptr() for tensor in results[1:]}) == len(inputs)


@pytest.mark.gpu
def test_the_bias_gradient_alone_needs_no_tensor_of_the_input_size(device):
    x, bias = (torch.randn(count, 1024, 256, device=device, dtype=torch.bfloat16) for count in (256, 1))
    output = fused_softmax(x, None, bias.requires_grad_())
    assert peak_bytes(lambda: torch.autograd.grad(output, bias, x)) < x.nbytes / 2
