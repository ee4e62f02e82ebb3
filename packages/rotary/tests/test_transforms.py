"""Under each of PyTorch's transforms, a call matches the reference or is refused by name."""

import itertools
from functools import partial

import pytest
import torch

from kernel_shared import assert_close, transforms
from kernel_shared.transforms import assert_matches_reference, assert_refused
from rotary import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS


@pytest.fixture
def x(device):
    return torch.randn(3, 2, 16, device=device)


def fixed_table(x):
    return torch.arange(48, device=x.device, dtype=x.dtype).view(3, 16).cos()


def rotate(x, backend, table=fixed_table):
    q, k = apply_rotary_pos_emb(x, x.sin(), table(x), table(x).flip(0), backend=backend)
    return q + k


def in_place(x, backend):
    q = x.clone()
    apply_rotary_pos_emb(q, None, fixed_table(x), fixed_table(x).flip(0), q, backend=backend)
    return q


def by_position(x, backend, table=fixed_table):
    q, k = x.clone(), x.sin()
    rotary_embedding(torch.arange(3, device=x.device).flip(0), q, k, 16, table(x), backend=backend)
    return q + k


def with_norm(x, backend, table=fixed_table):
    q, k = rms_norm_rotary(x, x.sin(), x[0, 0], x[0, 1], table(x), table(x).flip(0), backend=backend)
    return q + k


every_function = pytest.mark.parametrize("function", [rotate, in_place, by_position, with_norm])


@every_function
@pytest.mark.parametrize("mode", transforms.FORWARD_MODES)
def test_forward_mode_is_refused(x, mode, function):
    assert_refused(mode, function, x, "no forward-mode derivative")


def test_forward_mode_is_refused_when_compiled(x):
    assert_refused(transforms.compiled_jvp, by_position, x, "no forward-mode derivative")


@every_function
@pytest.mark.parametrize("mode", [*transforms.REVERSE_MODES, transforms.batched_gradients])
def test_gradients_match_the_reference(x, mode, function):
    assert_matches_reference(mode, function, x)


def test_only_the_plain_rotation_has_a_second_derivative(x):
    assert_matches_reference(transforms.grad_of_grad, rotate, x)
    assert_refused(transforms.grad_of_grad, with_norm, x, "no second derivative")


@pytest.mark.parametrize("mode", [transforms.vmap, transforms.functionalize])
def test_rotation_by_position_without_derivatives(x, mode):
    assert_matches_reference(mode, by_position, x)


@pytest.mark.parametrize("function", [rotate, by_position, with_norm])
@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        (transforms.jvp, "no forward-mode derivative"),
        (transforms.dual_tensor, "no forward-mode derivative"),
        (transforms.grad_of_vmap, "must not require a gradient"),
    ],
)
def test_derivatives_of_the_tables_are_refused(x, mode, reason, function):
    def of_the_table(x, backend):
        return function(x.detach(), backend, table=lambda _: x[:, 0])

    assert_refused(mode, of_the_table, x, reason)


def exported(function, x):
    return transforms.exported(function, x).module()


def decomposed(function, x):
    return transforms.exported(function, x).run_decompositions().module()


def backward(function, x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, x.cos())[0]


# Decomposing `in_place` leaves an `aten::copy`, which PyTorch itself refuses to differentiate.
@pytest.mark.parametrize(
    ("record", "function"),
    [(exported, in_place), *itertools.product([exported, decomposed], [rotate, by_position, with_norm])],
)
def test_a_graph_recorded_without_gradients_can_be_trained(x, record, function):
    graph = record(partial(function, backend="triton"), x)
    assert_close(backward(graph, x), backward(partial(function, backend="reference"), x.double()))


@pytest.mark.parametrize("mode", [transforms.grad, transforms.vmap])
def test_an_exported_rotation_by_position_can_be_transformed(x, mode):
    graph = exported(partial(by_position, backend="triton"), x)
    assert_close(mode(graph, x), mode(partial(by_position, backend="reference"), x.double()))


@pytest.mark.parametrize("function", [rotate, by_position, with_norm])
def test_an_exported_graph_refuses_only_to_differentiate_its_tables(x, function):
    def of_the_table(table, backend):
        return function(x, backend, table=lambda _: table)

    table = fixed_table(x)
    result = exported(partial(of_the_table, backend="triton"), table)(table.clone().requires_grad_())
    assert_close(result.detach(), of_the_table(table, "reference").double())
    with pytest.raises(ValueError, match="must not require a gradient"):
        result.sum().backward()
