"""A call that repeats an earlier layout skips work on the host, and stays right when anything else changes."""

import functools
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kernel_shared import assert_close
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits, recorded_preparations
from rotary import apply_rotary_pos_emb, reference, rms_norm_rotary, rotary_embedding
from rotary._rotate import checks


@pytest.fixture
def tables(device):
    return tuple(torch.randn(2, 5, 16, device=device))


def check(q, k, tables, q_embed=None, k_embed=None, **options):
    expected = reference.apply_rotary_pos_emb(q, k, *tables, **options)
    assert_same_bits(apply_rotary_pos_emb(q, k, *tables, q_embed, k_embed, **options), expected)


def random_arguments(device, needs_grad, **shapes):
    """The tables are narrow enough for either pairing."""
    shapes = {"q": (2, 5, 4, 32), "k": (2, 5, 2, 32), **shapes}
    leaves = {name: torch.randn(shape, device=device, requires_grad=needs_grad) for name, shape in shapes.items()}
    return leaves | {name: torch.randn(5, 16, device=device) for name in ("cos", "sin")}


@pytest.mark.parametrize("needs_grad", [False, True])
def test_every_parameter_of_the_rotation_counts(device, needs_grad):
    arguments, changes = (random_arguments(device, needs_grad) for _ in range(2))
    changes |= {f"{name}_embed": torch.zeros_like(arguments[name]) for name in "qk"} | {"complex_mode": True}
    assert_every_parameter_counts(apply_rotary_pos_emb, arguments, changes)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_every_parameter_of_the_norm_counts(device, needs_grad):
    arguments, changes = (random_arguments(device, needs_grad, q_weight=(32,), k_weight=(32,)) for _ in range(2))
    assert_every_parameter_counts(rms_norm_rotary, arguments, changes | {"eps": 0.5, "complex_mode": True})


@pytest.mark.parametrize("needs_grad", [False, True])
def test_every_parameter_of_the_rotation_by_position_counts(device, needs_grad):
    @functools.wraps(rotary_embedding)
    def on_copies(query, key, **others):
        """A leaf that needs a gradient cannot be written."""
        query, key = query.clone(), key.clone()
        rotary_embedding(query=query, key=key, **others)
        return query, key

    def draw(head_size, is_neox):
        query, key = (torch.randn(5, width, device=device, requires_grad=needs_grad) for width in (128, 64))
        tables = {"positions": torch.randperm(50, device=device)[:5], "cos_sin_cache": torch.randn(50, 16).to(device)}
        return {"query": query, "key": key, "head_size": head_size, "is_neox": is_neox, **tables}

    assert_every_parameter_counts(on_copies, draw(32, True), draw(16, False) | {"rope_dim_offset": 8, "inverse": True})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("with_keys", [False, True])
@pytest.mark.parametrize("function", [apply_rotary_pos_emb, rms_norm_rotary])
def test_a_repeated_training_call_prepares_nothing(device, monkeypatch, function, with_keys, autocast):
    weights = {"q_weight": (32,), "k_weight": (32,)} if function is rms_norm_rotary else {}
    arguments = random_arguments(device, True, **weights)
    arguments = {name: x if with_keys or not name.startswith("k") else None for name, x in arguments.items()}
    leaves = [x for x in arguments.values() if x is not None and x.requires_grad]

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            outputs = [x for x in function(**arguments) if x is not None]
            return outputs, torch.autograd.grad(outputs, leaves, outputs)

    calls = 3 if function is rms_norm_rotary else 2  # The norm has a backward call for each of q and k.
    with recorded_preparations() as prepared:
        first = step()
        assert len(prepared) == calls
        monkeypatch.setattr(checks, "check_rotation", None)
        assert_same_bits(step(), first)
        assert len(prepared) == calls


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("with_keys", [False, True])
def test_the_second_call_skips_the_checks(device, tables, monkeypatch, in_place, with_keys):
    first, second = torch.randn(2, 2, 5, 4, 32, device=device)
    expected = reference.apply_rotary_pos_emb(second[0], second[1] if with_keys else None, *tables)
    for q, k in (first, second):
        k = k if with_keys else None
        result = apply_rotary_pos_emb(q, k, *tables, *((q, k) if in_place else ()))
        monkeypatch.setattr(checks, "check_rotation", None)
    assert_same_bits(result, expected)


def test_changes_of_alignment_strides_and_pairing(device, tables):
    buffer = torch.randn(5 * 4 * 32 + 1, device=device)
    for q in (buffer[:-1].view(5, 4, 32), buffer[1:].view(5, 4, 32), buffer[:-1].view(4, 5, 32).transpose(0, 1)):
        for complex_mode in (False, True):
            check(q, None, tables, complex_mode=complex_mode)


def test_changes_of_the_norms_options(device, tables):
    q, weight = torch.randn(5, 4, 32, device=device), torch.randn(32, device=device)
    for options in [{}, {"eps": 0.5}, {"complex_mode": True}] * 2:
        expected = reference.rms_norm_rotary(q.double(), None, weight, None, *tables, **options)
        assert_close(rms_norm_rotary(q, None, weight, None, *tables, **options)[0], expected[0])


def test_changes_of_head_size_and_pairing_by_position(device, tables):
    positions = torch.arange(5, device=device).flip(0)
    for head_size, is_neox in [(32, True), (16, True), (32, False)] * 2:
        actual, expected = torch.randn(5, 128, device=device).repeat(2, 1, 1)
        rotary_embedding(positions, actual, None, head_size, tables[0], is_neox)
        reference.rotary_embedding(positions, expected, None, head_size, tables[0], is_neox)
        assert_same_bits(actual, expected)


def test_outputs_that_move_onto_the_inputs(device, tables):
    buffer = torch.randn(4, 5, 4, 32, device=device)
    shifted = buffer.flatten(0, 1)[1:6]
    q, k, q_embed, k_embed = buffer
    for outputs in ((q_embed, k_embed), (k, q), (shifted, k_embed), (q[:], k[:]), (q_embed, k_embed)):
        check(q, k, tables, *outputs)
    with pytest.raises(ValueError, match="must be different tensors"):
        apply_rotary_pos_emb(q, k, *tables, q_embed, q_embed)


def test_gradients_after_a_call_without(device, tables):
    q = torch.randn(5, 4, 32, device=device)
    apply_rotary_pos_emb(q, None, *tables)
    assert apply_rotary_pos_emb(q.requires_grad_(), None, *tables)[0].requires_grad


def test_every_call_in_place_is_seen_by_autograd(device, tables):
    q = torch.randn(5, 4, 32, device=device)
    apply_rotary_pos_emb(q, None, *tables, q)
    loss = (q * torch.ones_like(q, requires_grad=True)).sum()
    apply_rotary_pos_emb(q, None, *tables, q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@torch.inference_mode()
def test_inference_mode(device, tables):
    for q in torch.randn(2, 5, 4, 32, device=device):
        check(q, None, tables, q)


@pytest.mark.gpu
def test_a_profiler_attached_later_hears_of_each_launch(device, tables):
    from triton import knobs

    q = torch.randn(5, 4, 32, device=device)
    check(q, None, tables)
    launches = []
    knobs.runtime.launch_enter_hook.add(launches.append)
    try:
        check(q, None, tables)
    finally:
        knobs.runtime.launch_enter_hook.remove(launches.append)
    check(q, None, tables)
    assert [launch.get()["name"] for launch in launches] == ["rotate_kernel"]


def test_a_checkpoint_without_keys_may_be_recomputed_under_a_dispatch_mode(device):
    q, weight = torch.randn(3, 2, 16, device=device, requires_grad=True), torch.randn(16, device=device)
    norm = partial(rms_norm_rotary, q, None, weight, None, *torch.randn(2, 3, 16, device=device))
    loss = checkpoint(lambda: norm()[0], use_reentrant=False).sum()
    with FlopCounterMode(display=False):
        (gradient,) = torch.autograd.grad(loss, q)
    assert gradient.equal(torch.autograd.grad(norm()[0].sum(), q)[0])
