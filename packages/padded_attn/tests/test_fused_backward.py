"""The Hopper kernel that gives all three gradients with five matmuls."""

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads, runs_hopper_kernels
from padded_attn import padded_attention, reference


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (72, 72), (32, 48)])
def test_hidden_tiles_take_no_turn(make_inputs, make_mask, check, force_fused_backward, launched, sizes, causal):
    force_fused_backward()
    mask = make_mask(420, [(10, 120), (256, 420)])
    check(make_inputs(1, 420, (1, 1), sizes, torch.bfloat16), mask, query_mask=mask, causal=causal)
    assert "finish_dq_kernel_sm90" in launched and "backward_dq_kernel_sm90" not in launched


@pytest.mark.parametrize(("queries", "keys", "splits"), [(140, 300, 1), (300, 140, 2), (260, 260, 4)])
def test_groups_splits_and_unequal_lengths(
    make_inputs, check, force_fused_backward, force_splits, queries, keys, splits
):
    force_fused_backward()
    force_splits(splits)
    check(make_inputs(1, keys, (2, 1), (128, 128), queries=queries), causal=True)


def test_an_empty_row_and_the_gradient_of_the_log_sum_exp(make_inputs, make_mask, force_fused_backward):
    force_fused_backward()
    inputs, mask = make_inputs(2, 140, (2, 2)), make_mask(140, [], [(3, 135)])

    def gradients(attend, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out, lse = attend(*leaves, mask, return_lse=True)
        return torch.autograd.grad(out.sum() + lse[1].sin().sum(), leaves)

    expected = gradients(reference.padded_attention, [x.double() for x in inputs])
    for got, wanted in zip(gradients(padded_attention, inputs), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.gpu
@pytest.mark.reruns
@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, False), (128, True)])
def test_long_calls_select_it_and_repeat_their_bits(device, make_inputs, make_mask, launched, size, causal):
    inputs = make_inputs(2, 4200, (24, 24), (size, size), torch.bfloat16)
    mask, grad = make_mask(4200, [(0, 77), (512, 4200)], [(0, 3000)]), torch.randn_like(inputs[0])

    def results(attend, *tensors):
        return output_and_grads(lambda *x: attend(*x, mask, query_mask=mask, causal=causal), tensors[:3], tensors[3])

    first = results(padded_attention, *inputs, grad)
    assert ("finish_dq_kernel_sm90" in launched) == runs_hopper_kernels(device)
    expected = results(reference.padded_attention, *(x[:, :, -1:].double() for x in (*inputs, grad)))
    for got, wanted in zip(first, expected, strict=True):
        assert_close(got[:, :, -1:], wanted)
    for _ in range(20):
        assert_same_bits(results(padded_attention, *inputs, grad), first)
