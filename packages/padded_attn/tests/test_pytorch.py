"""The kernels are at home in the rest of PyTorch."""

import importlib
from functools import partial

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import padded_attn
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn import padded_attention
from padded_attn._attention import ops


def train_step(attend, q, k, v, mask):
    return output_and_grads(lambda *x: attend(*x, mask, query_mask=mask), (q, k, v), q)


@pytest.fixture
def masked_inputs(device, make_inputs):
    return lambda keys, **options: [*make_inputs(2, keys, **options), torch.rand(2, keys, device=device) > 0.2]


def test_compile_with_dynamic_shapes(masked_inputs):
    compiled = testing.compiled(padded_attention)
    for keys, stance in ((40, "default"), (270, "fail_on_recompile")):
        inputs = masked_inputs(keys)
        with torch.compiler.set_stance(stance):
            assert_same_bits(train_step(compiled, *inputs), train_step(padded_attention, *inputs))


def test_wrapped_keys_and_lazily_negated_values(masked_inputs):
    q, k, v, mask = masked_inputs(20)
    expected = padded_attention(q, k, v, mask)
    assert_same_bits(padded_attention(q, TwoTensor(k, k.clone()), v, mask).b, expected)
    assert_same_bits(padded_attention(q, k, (-v)._neg_view(), mask), expected)


def test_opcheck(masked_inputs):
    *inputs, mask = masked_inputs(20)
    results = torch.library.opcheck(ops.FORWARD.op, (*(x.requires_grad_() for x in inputs), mask, None, False, 0.1))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, masked_inputs, reentrant):
    *inputs, mask = masked_inputs(40, dtype=torch.bfloat16)
    expected = train_step(padded_attention, *inputs, mask)
    leaves = [x.float().requires_grad_() for x in inputs]
    with torch.autocast(device.type, torch.bfloat16):
        out = checkpoint(partial(padded_attention, query_mask=mask), *leaves, mask, use_reentrant=reentrant)
    out.backward(inputs[0])
    assert_same_bits([out, *(x.grad for x in leaves)], [expected[0], *(x.float() for x in expected[1:])])


def test_a_second_derivative_is_refused(make_inputs):
    inputs = [x.requires_grad_() for x in make_inputs(keys=9)]
    (grad_q,) = torch.autograd.grad(padded_attention(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (grad_q.sum() + inputs[1].sum()).backward()


def test_a_vendored_copy_runs_its_own_code(masked_inputs, tmp_path, monkeypatch):
    copy = testing.vendored(padded_attn, tmp_path)
    inputs = masked_inputs(20)
    expected = padded_attention(*inputs)
    both = testing.compiled(lambda *x: (copy.padded_attention(*x), padded_attention(*x)))
    assert_same_bits(both(*inputs), (expected, expected))
    launch = importlib.import_module(f"{copy.__name__}._attention.launch")
    stock = launch.forward
    monkeypatch.setattr(launch, "forward", lambda recorder, q, k, _v, *others: stock(recorder, q, k, k, *others))
    testing.forget_prepared_calls()
    q, k, _, *others = inputs
    assert_same_bits(both(*inputs), (padded_attention(q, k, k, *others), expected))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.quick
def test_graph_replay_sees_a_mask_edited_in_place(masked_inputs):
    inputs = masked_inputs(900, dtype=torch.bfloat16)
    graph, result = testing.captured(lambda: train_step(padded_attention, *inputs))
    inputs[3][0, :500], inputs[3][1, 200:] = False, True
    graph.replay()
    assert_same_bits(result, train_step(padded_attention, *inputs))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_side_stream(masked_inputs):
    step, inputs = partial(train_step, padded_attention), masked_inputs(400)
    assert_same_bits(testing.on_side_stream(step, *inputs), step(*inputs))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_the_first_call_of_a_new_thread(make_inputs):
    attend = partial(padded_attention, *make_inputs(keys=1280, queries=208))
    assert_same_bits(testing.on_new_thread(attend), attend())


@pytest.mark.gpu
def test_new_lengths_compile_few_variants(masked_inputs, tmp_path):
    fresh = testing.vendored(padded_attn, tmp_path)
    testing.compile_only_what_runs()
    with testing.recorded_compiles() as compiles:
        for keys in range(1, 301):
            fresh.padded_attention(*masked_inputs(keys))
    assert len(compiles) <= 10
