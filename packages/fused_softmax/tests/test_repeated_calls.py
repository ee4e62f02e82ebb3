"""A prepared call is repeated for every call that it suits, and for no other."""

from collections import deque

import pytest
import torch

from fused_softmax import fused_softmax, reference
from fused_softmax._common import launch_cache
from fused_softmax._common.recorder import Launch
from fused_softmax._softmax import checks, tuning
from kernel_shared import assert_close, testing
from kernel_shared.repeated_calls import assert_every_parameter_counts


def random_inputs(device):
    x, bias = torch.randn(3, 2, 4, 7, device=device), torch.randn(2, 4, 7, device=device)
    return x, torch.rand(3, 7, device=device) > 0.3, bias


def train_step(x, mask, *biases):
    return testing.output_and_grads(lambda x, *biases: fused_softmax(x, mask, biases), (x, *biases), x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("with_out", [False, True])
def test_every_parameter_counts(device, training, with_out):
    x, mask, bias = random_inputs(device)
    other_x, other_bias = (torch.randn_like(each).requires_grad_(training) for each in (x, bias))
    out, other_out = (torch.zeros_like(x), None) if with_out else (None, torch.zeros_like(x))
    assert_every_parameter_counts(
        fused_softmax,
        {"input": x.requires_grad_(training), "mask": mask, "bias": bias.requires_grad_(training), "out": out},
        {"input": other_x, "mask": ~mask, "bias": [bias, other_bias], "scale": 0.5, "out": other_out},
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_a_repeated_training_call_prepares_and_checks_nothing(device, monkeypatch, autocast):
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        inputs = random_inputs(device)
        first = train_step(*inputs)
        monkeypatch.delattr(checks, "check_arguments")
        with testing.recorded_preparations() as prepared:
            testing.assert_same_bits(train_step(*[x.clone() for x in inputs]), first)
    assert not prepared


def test_a_repeated_call_in_place_prepares_and_checks_nothing(device, monkeypatch):
    x, mask, bias = random_inputs(device)
    again = x.clone()
    fused_softmax(x, mask, bias, out=x)
    monkeypatch.delattr(checks, "check_arguments")
    with testing.recorded_preparations() as prepared:
        assert fused_softmax(again, mask, bias, out=again) is again
    testing.assert_same_bits(again, x)
    assert not prepared and again._version == 1


def test_repeated_calls_see_where_the_output_lies(device, launches):
    memory = torch.empty(8, 64, device=device)
    for start, is_direct in [(4, True), (1, False), (0, True), (1, False), (4, True)]:
        x, out = memory.normal_()[:4], memory[start : start + 4]
        expected = x.double().softmax(-1)
        assert_close(fused_softmax(x, out=out), expected)
        assert (launches[-1][1] == out.data_ptr()) == is_direct


def test_repeated_calls_see_which_gradients_are_needed(device):
    x, mask, bias = random_inputs(device)
    _, *expected = train_step(x, mask, bias)
    for index in (0, 1, 0, 1):
        inputs = [x.detach(), bias.detach()]
        leaf = inputs[index].requires_grad_()
        assert_close(torch.autograd.grad(fused_softmax(inputs[0], mask, inputs[1]), leaf, x)[0], expected[index])


@pytest.mark.parametrize("bias_shape", [(2, 4, 7), (3, 2, 4, 7)], ids=["shared", "whole"])
def test_training_takes_no_step_in_pytorch(device, bias_shape):
    x, mask, _ = random_inputs(device)
    with testing.recorded_preparations() as prepared:
        train_step(x, mask, torch.randn(bias_shape, device=device))
    assert len(prepared) == 2
    assert all(isinstance(step, Launch) for recorder in prepared for step in recorder.steps)


def test_a_bias_of_lower_rank_needs_no_view_in_the_graph(device):
    x, mask, bias = random_inputs(device)
    out = fused_softmax(x, mask, bias.requires_grad_())  # In torch 2.11 its node goes when it does.
    nodes = [node for node, _ in out.grad_fn.next_functions if node]
    assert [node.variable is bias for node in nodes] == [True]


def test_the_backward_pass_stays_out_of_the_graph_of_the_mask(device):
    x, source = (torch.randn(3, 7, device=device, requires_grad=True) for _ in range(2))
    mask = source.relu()
    mask.sum().backward()  # This frees the mask's graph.
    for _ in range(2):
        fused_softmax(x, mask).backward(x.detach())
        assert not fused_softmax(x.detach(), mask).requires_grad


def test_biases_may_come_in_any_sequence(device):
    x, mask, bias = random_inputs(device)
    expected = fused_softmax(x, mask, [bias, bias])
    testing.assert_same_bits(fused_softmax(x, mask, deque([bias, bias])), expected)
    with pytest.raises(ValueError, match="at most two tensors"):
        fused_softmax(x, mask, [bias] * 3)


@pytest.mark.parametrize("width", [40, tuning.LONGEST_HELD_ROW + 8])
def test_repeated_calls_see_new_tensors_and_layouts(device, width):
    for layout in (torch.clone, torch.clone, testing.scrambled, testing.scrambled, torch.clone):
        x, first, second = (layout(torch.randn(*rows, width, device=device)) for rows in ((2, 3), (3,), (2, 1)))
        mask = layout(torch.rand(2, width, device=device) > 0.3)
        expected = reference.fused_softmax(x.double(), mask, [first.double(), second.double()], scale=0.5)
        assert_close(fused_softmax(x, mask, [first, second], scale=0.5), expected)
    assert len(launch_cache.CALLS) == 2
    fused_softmax(x, mask, first)
    with pytest.raises(TypeError, match=r"bias\[1\] must be a tensor"):
        fused_softmax(x, mask, [first, None])


def test_repeated_calls_see_each_option_change(device):
    x = torch.randn(3, 7, device=device)
    for scale in (0.1, 0.9, 1.0) * 2:
        assert_close(fused_softmax(x, scale=scale), (x.double() * scale).softmax(-1))
    assert len(launch_cache.CALLS) == 3
