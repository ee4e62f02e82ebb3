"""The kernels are at home in the rest of PyTorch."""

import importlib
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import forgetting_attn
from forgetting_attn import parallel_forgetting_attn, reference
from forgetting_attn._attention import ops
from kernel_shared import accuracy, testing
from kernel_shared.testing import assert_same_bits, output_and_grads


def train_step(attend, *inputs):
    return output_and_grads(attend, inputs, inputs[0])


@pytest.mark.parametrize("packed", [False, True])
def test_compile_with_dynamic_shapes(device, make_inputs, packed):
    compiled = testing.compiled(parallel_forgetting_attn)
    for keys, stance in ((140, "default"), (270, "fail_on_recompile")):
        inputs = make_inputs(1 if packed else 3, keys, (4, 2))
        options = {"cu_seqlens": torch.tensor([0, 9, keys], device=device)} if packed else {"window_size": 50}
        with torch.compiler.set_stance(stance):
            actual = train_step(partial(compiled, **options), *inputs)
        assert_same_bits(actual, train_step(partial(parallel_forgetting_attn, **options), *inputs))


def test_opcheck(make_inputs):
    inputs = [x.requires_grad_() for x in make_inputs(2, 128)]
    results = torch.library.opcheck(ops.FORWARD.op, (*inputs, None, None, 0.1, None, 2**-24))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, make_inputs, reentrant):
    q, k, v, g = make_inputs(keys=40, dtype=torch.bfloat16)
    expected = train_step(parallel_forgetting_attn, q, k, v, g)
    leaves = [x.float().clone().requires_grad_() for x in (q, k, v, g)]
    with torch.autocast(device.type, torch.bfloat16):
        out = checkpoint(parallel_forgetting_attn, *leaves, use_reentrant=reentrant)
    out.backward(q)
    assert_same_bits([out, *(x.grad for x in leaves)], [expected[0], *(x.float() for x in expected[1:])])


def test_a_second_derivative_is_refused(make_inputs):
    inputs = [x.requires_grad_() for x in make_inputs(keys=9)]
    (grad_q,) = torch.autograd.grad(parallel_forgetting_attn(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (grad_q.sum() + inputs[1].sum()).backward()


def test_a_vendored_copy_runs_its_own_code(make_inputs, tmp_path, monkeypatch):
    copy = testing.vendored(forgetting_attn, tmp_path)
    inputs = make_inputs(keys=20)
    expected = parallel_forgetting_attn(*inputs)
    both = testing.compiled(lambda *x: (copy.parallel_forgetting_attn(*x), parallel_forgetting_attn(*x)))
    assert_same_bits(both(*inputs), (expected, expected))
    launch = importlib.import_module(f"{copy.__name__}._attention.launch")
    stock = launch.forward
    monkeypatch.setattr(launch, "forward", lambda recorder, q, k, _v, *others: stock(recorder, q, k, k, *others))
    testing.forget_prepared_calls()
    q, k, _, *others = inputs
    assert_same_bits(both(*inputs), (parallel_forgetting_attn(q, k, k, *others), expected))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.quick
def test_graph_replay_sees_new_inputs_and_boundaries(device, make_inputs):
    inputs = make_inputs(keys=900, dtype=torch.bfloat16)
    cu_seqlens = torch.tensor([0, 100, 900], device=device)
    step = partial(train_step, partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens), *inputs)
    graph, result = testing.captured(step)
    inputs[0].normal_()
    inputs[3].uniform_(-0.5, 0)
    cu_seqlens[1:] = torch.tensor([700, 850])
    graph.replay()
    assert_same_bits(result, step())


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_side_stream(make_inputs):
    step, inputs = partial(train_step, parallel_forgetting_attn), make_inputs(keys=400)
    assert_same_bits(testing.on_side_stream(step, *inputs), step(*inputs))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_the_first_call_of_a_new_thread(make_inputs):
    attend = partial(parallel_forgetting_attn, *make_inputs(keys=1280, queries=208))
    assert_same_bits(testing.on_new_thread(attend), attend())


@pytest.mark.gpu
def test_tf32_only_when_asked_for(make_inputs, monkeypatch):
    inputs = make_inputs(dtype=torch.float32)
    expected = reference.parallel_forgetting_attn(*(x.double() for x in inputs))
    assert accuracy.rms_ratio(parallel_forgetting_attn(*inputs), expected) < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < accuracy.rms_ratio(parallel_forgetting_attn(*inputs), expected) < 1e-2


@pytest.mark.gpu
def test_new_lengths_compile_few_variants(make_inputs, tmp_path):
    fresh = testing.vendored(forgetting_attn, tmp_path)
    testing.compile_only_what_runs()
    with testing.recorded_compiles() as compiles:
        for keys in range(1, 301):
            fresh.parallel_forgetting_attn(*make_inputs(1, keys))
    assert len(compiles) <= 10
