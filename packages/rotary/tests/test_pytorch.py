"""The kernel is at home in the rest of PyTorch."""

import importlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rotary
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, output_and_grads
from rotary import apply_rotary_pos_emb, reference
from rotary._rotate import ops


def random_inputs(device, tokens=5):
    q, k = (torch.randn(2, tokens, heads, 32, device=device, dtype=torch.bfloat16) for heads in (4, 2))
    return q, k, *torch.randn(2, 2, tokens, 32, device=device, dtype=torch.bfloat16)


def train_step(rotate, q, k, cos, sin):
    return output_and_grads(lambda q, k: torch.cat(rotate(q, k, cos, sin), -2), (q, k), torch.cat((q, k), -2))


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(apply_rotary_pos_emb)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = random_inputs(device, tokens)
        with torch.compiler.set_stance(stance):
            assert_same_bits(train_step(compiled, *inputs), train_step(reference.apply_rotary_pos_emb, *inputs))


def test_compile_in_place_without_keys(device):
    q, _, cos, sin = random_inputs(device)
    expected, _ = reference.apply_rotary_pos_emb(q, None, cos, sin)
    testing.compiled(lambda q: apply_rotary_pos_emb(q, None, cos, sin, q))(q)
    assert_same_bits(q, expected)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("with_norm", [False, True])
def test_an_output_needs_a_gradient_only_if_its_input_does(device, traced, with_norm):
    q, k, cos, sin = (x.detach() for x in random_inputs(device))
    weights = torch.ones(2, q.shape[-1], device=device) if with_norm else ()
    function = rotary.rms_norm_rotary if with_norm else apply_rotary_pos_emb
    q_out, k_out = (testing.compiled(function) if traced else function)(q.requires_grad_(), k, *weights, cos, sin)
    assert (q_out.requires_grad, k_out.requires_grad) == (True, False)
    assert torch.autograd.grad(q_out.sum(), q)[0].isfinite().all()


@pytest.mark.reruns
def test_reruns_give_the_same_bits(device):
    tokens, reruns = (4096, 20) if device.type == "cuda" else (3, 1)
    q, k, cos, sin = random_inputs(device, tokens)
    positions = torch.randint(tokens, (2, tokens), device=device)

    def run():
        in_place = q.clone(), k.clone()
        rotary.rotary_embedding(positions, *in_place, 32, cos[0])
        return in_place, train_step(apply_rotary_pos_emb, q, k, cos, sin)

    first = run()
    for _ in range(reruns):
        assert_same_bits(run(), first)


def test_opcheck(device):
    q, k, cos, sin = random_inputs(device)
    results = torch.library.opcheck(
        ops.FORWARD.op, (q.requires_grad_(), k.requires_grad_(), cos, sin, None, *[False] * 4)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, reentrant):
    q, k, cos, sin = inputs = random_inputs(device)
    expected = train_step(reference.apply_rotary_pos_emb, *inputs)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = checkpoint(
            apply_rotary_pos_emb, q.requires_grad_(), k.requires_grad_(), cos, sin, use_reentrant=reentrant
        )
    torch.autograd.backward(outputs, (q, k))
    assert_same_bits([torch.cat(outputs, -2), q.grad, k.grad], expected)


def test_a_vendored_copy_runs_its_own_code(device, tmp_path, monkeypatch):
    copy = testing.vendored(rotary, tmp_path)
    q, k, cos, sin = inputs = random_inputs(device)
    expected = reference.apply_rotary_pos_emb(*inputs)
    both = testing.compiled(lambda *args: (copy.apply_rotary_pos_emb(*args), apply_rotary_pos_emb(*args)))
    assert_same_bits(both(*inputs), (expected, expected))
    launch = importlib.import_module(f"{copy.__name__}._rotate.launch")

    def write_zeros(recorder, states, *_):
        for out in states[2:]:
            recorder.run(torch.Tensor.zero_, out)

    monkeypatch.setattr(launch, "rotate", write_zeros)
    testing.forget_prepared_calls()
    assert_same_bits(both(q, k, cos, sin), ((q * 0, k * 0), expected))


@pytest.mark.gpu
def test_graph_replay_sees_new_inputs(device):
    inputs = random_inputs(device)
    graph, result = testing.captured(lambda: train_step(apply_rotary_pos_emb, *inputs))
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    assert_same_bits(result, train_step(reference.apply_rotary_pos_emb, *inputs))


@pytest.mark.gpu
def test_side_stream(device):
    inputs = random_inputs(device)
    assert_same_bits(testing.on_side_stream(apply_rotary_pos_emb, *inputs), reference.apply_rotary_pos_emb(*inputs))


@pytest.mark.gpu
def test_new_lengths_compile_nothing_new(device, tmp_path):
    fresh = testing.vendored(rotary, tmp_path)
    with testing.recorded_compiles() as compiles:
        for tokens in range(1, 301):
            fresh.apply_rotary_pos_emb(*random_inputs(device, tokens))
    assert len(compiles) == 1
