"""`indexer_loss` and its gradients agree with the reference in float64."""

import math
from functools import partial

import pytest
import torch

from fp8_index import indexer_loss, reference
from fp8_index._loss import ops
from kernel_shared import assert_close, testing
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.sparse import selection
from kernel_shared.testing import assert_same_bits, output_and_grads

NAMES = ("q", "k", "weights", "indices", "target")


@pytest.fixture
def make_inputs(device):
    def make(queries=4, heads=5, size=32, keys=90, picks=70, dtype=torch.float16):
        q, k = (torch.randn(*shape, size, device=device).to(dtype) for shape in ((queries, heads), (keys,)))
        k, indices = selection(k, queries, picks)
        target = torch.randn(queries, picks, device=device).relu().masked_fill(indices < 0, math.nan)
        return q, k, torch.randn(queries, heads, device=device) * (max(heads, 1) * size) ** -0.5, indices, target

    return make


def run(function, inputs, grad):
    return output_and_grads(lambda *x: function(*x, *inputs[3:]), inputs[:3], grad)


def check(inputs, grad=None):
    grad = torch.randn(len(inputs[0]), device=inputs[0].device) if grad is None else grad
    actual = run(partial(indexer_loss, backend="triton"), inputs, grad)
    expected = run(reference.indexer_loss, [x.double() if x.is_floating_point() else x for x in inputs], grad)
    for name, got, wanted in zip(("loss", "dq", "dk", "dweights"), actual, expected, strict=True):
        assert_close(got, wanted, rms=RMS_FLOOR[got.dtype], name=name)
    return actual


def test_the_reference_is_a_kl_divergence(device):
    q, k, weights = (torch.randn(*shape, device=device).double() for shape in ((1, 3, 8), (6, 8), (1, 3)))
    indices, target = torch.tensor([[4, -1, 0, 4, 6]], device=device), torch.tensor([[1, 9, 0, 3, 9.0]], device=device)
    scores = weights[0] @ (q[0] @ k[[4, 0, 4]].T).relu()
    expected = torch.nn.functional.kl_div(scores.log_softmax(0), scores.new_tensor([0.25, 0, 0.75]), reduction="sum")
    assert_close(reference.indexer_loss(q, k, weights, indices, target), expected[None])


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [pytest.param(64, 128, torch.bfloat16, marks=pytest.mark.quick), (1, 20, torch.float16), (128, 32, torch.float16)],
)
def test_the_loss_and_its_gradients(make_inputs, heads, size, dtype, repeatable):
    torch.use_deterministic_algorithms(repeatable, warn_only=True)
    check(make_inputs(4, heads, size, dtype=dtype))


def test_a_row_without_keys_or_without_a_target_counts_for_nothing(make_inputs):
    q, k, weights, _, target = inputs = make_inputs()
    target[0], q[0], q[-1], weights[-1] = 0, math.nan, math.nan, math.nan
    loss, dq, dk, dweights = check(inputs)
    assert not any(x[[0, -1]].any() for x in (loss, dq, dweights)) and not dk[k.isnan()].any()


def test_small_weights_do_not_underflow_float16(make_inputs, device):
    q, k, weights, *others = make_inputs(picks=300)
    check((q, k, weights * 1e-4, *others), torch.full((4,), 1e4, device=device))


def test_any_strides_and_dtypes(make_inputs):
    q, k, weights, indices, target = make_inputs(keys=3, picks=9)
    check([testing.scrambled(x) for x in (q, k, weights.bfloat16(), indices.int(), target.half())])
    check((q, testing.spread_out(k, 0), weights, indices, target))


@pytest.mark.parametrize("empty", ["queries", "keys", "picks"])
def test_empty_tensors(make_inputs, backend, empty):
    inputs = make_inputs(**{empty: 0})
    results = run(partial(indexer_loss, backend=backend), inputs, inputs[2][:, 0])
    assert [x.shape for x in results[1:]] == [x.shape for x in inputs[:3]] and not any(x.any() for x in results)


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_shape_or_dtype_is_refused_by_name(make_inputs, backend, name):
    arguments = dict(zip(NAMES, make_inputs(), strict=True))
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        indexer_loss(**arguments | {name: arguments[name][0]}, backend=backend)
    with pytest.raises(TypeError, match=f"{name} must have dtype"):
        indexer_loss(**arguments | {name: arguments[name].bool()}, backend=backend)


def test_the_kernels_refuse_larger_heads(make_inputs):
    with pytest.raises(ValueError, match="1 to 128 heads of size 1 to 128"):
        indexer_loss(*make_inputs(size=129), backend="triton")


def test_every_parameter_counts(make_inputs):
    first, second = (dict(zip(NAMES, [x.nan_to_num() for x in make_inputs(picks=9)], strict=True)) for _ in range(2))
    assert_every_parameter_counts(indexer_loss, first, second)


def test_the_target_is_a_constant(make_inputs, backend):
    *inputs, target = make_inputs(picks=9)
    assert not indexer_loss(*inputs, target.requires_grad_(), backend=backend).requires_grad


def test_compile_with_dynamic_shapes_and_opcheck(make_inputs):
    compiled = testing.compiled(indexer_loss)
    for queries, stance in ((3, "default"), (4, "fail_on_recompile")):
        inputs = make_inputs(queries, keys=7 * queries, picks=3 * queries)
        with torch.compiler.set_stance(stance):
            assert_same_bits(*(run(each, inputs, inputs[2][:, 0]) for each in (compiled, indexer_loss)))
    leaves = [x.nan_to_num().requires_grad_(index < 3) for index, x in enumerate(inputs)]
    assert set(torch.library.opcheck(ops.FORWARD.op, leaves).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.reruns
def test_full_size_reruns_and_graphs(make_inputs):
    inputs = make_inputs(200, 64, 128, 4096, 2048, torch.bfloat16)
    grad = torch.rand_like(inputs[2][:, 0])
    expected = check(inputs, grad)
    graph, results = testing.captured(lambda: run(indexer_loss, inputs, grad))
    for _ in range(20):
        graph.replay()
        assert_same_bits(results, expected)
