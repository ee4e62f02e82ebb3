"""The kernel is at home in the rest of PyTorch."""

import importlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_softmax as package
from fused_softmax import fused_softmax, reference
from fused_softmax._softmax import ops, partition
from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits, output_and_grads


def random_inputs(device, size=7):
    x, bias = (torch.randn(count, 2, size, size, device=device, dtype=torch.bfloat16) for count in (3, 1))
    return x, torch.rand(3, size, device=device) > 0.3, bias


def train_step(softmax, x, mask, bias):
    return output_and_grads(lambda x, bias: softmax(x, mask, bias), (x, bias), x)


def test_compile_with_dynamic_shapes(device):
    def two_biases(x, mask, bias):
        return fused_softmax(x, mask, (bias[0], mask[:, None, None].float()), scale=0.5)

    compiled = testing.compiled(two_biases)
    for size, stance in ((7, "default"), (5, "fail_on_recompile")):
        inputs = random_inputs(device, size)
        with torch.compiler.set_stance(stance):
            assert_same_bits(train_step(compiled, *inputs), train_step(two_biases, *inputs))


def test_compile_in_place_with_a_scale_from_the_shape(device):
    x, mask, _ = random_inputs(device)
    expected = fused_softmax(x, mask, scale=7**-0.5)
    testing.compiled(lambda x: fused_softmax(x, mask, scale=x.shape[-1] ** -0.5, out=x))(x)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("full_rank", [True, False])
def test_opcheck(device, full_rank):
    x, mask, bias = random_inputs(device)
    mask, bias = (mask[:, None, None], bias) if full_rank else (mask, bias[0])
    gradients = (x, fused_softmax(x, mask), mask, 1.0, True, bias.shape, bias.dtype, x.shape, x.dtype)
    assert set(torch.library.opcheck(ops.BACKWARD.op, gradients).values()) == {"SUCCESS"}
    softmax = (x.requires_grad_(), mask, bias.requires_grad_(), None, 1.0)
    assert set(torch.library.opcheck(ops.FORWARD.op, softmax).values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, reentrant):
    x, mask, bias = random_inputs(device)
    expected = train_step(fused_softmax, x, mask, bias)
    with torch.autocast(device.type, torch.bfloat16):
        output = checkpoint(fused_softmax, x.requires_grad_(), mask, bias.requires_grad_(), use_reentrant=reentrant)
    output.backward(x.detach())
    assert_same_bits([output, x.grad, bias.grad], expected)


def test_a_vendored_copy_runs_its_own_code(device, tmp_path, monkeypatch):
    copy = testing.vendored(package, tmp_path)
    inputs = random_inputs(device)
    expected = fused_softmax(*inputs)
    both = testing.compiled(lambda *args: (copy.fused_softmax(*args), fused_softmax(*args)))
    assert_same_bits(both(*inputs), (expected, expected))
    launch = importlib.import_module(f"{copy.__name__}._softmax.launch")
    monkeypatch.setattr(launch, "forward", lambda recorder, *args: recorder.run(torch.Tensor.zero_, args[-2]))
    testing.forget_prepared_calls()
    assert_same_bits(both(*inputs), (expected * 0, expected))


def test_row_lengths_share_few_tile_shapes():
    splits = {width: partition._split_row(width, 2) for width in range(1, 8193)}
    assert len(set(splits.values())) <= 44
    # From width 9 on, at most a fifth of a tile's lanes are idle.
    assert all(5 * width >= 4 * chunks * block for width, (chunks, block) in splits.items() if width >= 9)
    assert all((chunks - 1) * block < width <= chunks * block for width, (chunks, block) in splits.items())


@pytest.mark.gpu
@pytest.mark.quick
def test_graph_replay_sees_new_inputs(device):
    x, mask, bias = inputs = random_inputs(device)
    graph, result = testing.captured(lambda: train_step(fused_softmax, *inputs))
    x.normal_()
    bias.normal_()
    mask.logical_not_()
    graph.replay()
    assert_same_bits(result, train_step(fused_softmax, *inputs))


@pytest.mark.gpu
def test_side_stream(device):
    x, mask, bias = inputs = random_inputs(device)
    expected = reference.fused_softmax(x.double(), mask, bias.double())
    assert_close(testing.on_side_stream(fused_softmax, *inputs), expected, eager=reference.fused_softmax(*inputs))


@pytest.mark.gpu
def test_new_lengths_compile_nothing_new(device, tmp_path):
    fresh = testing.vendored(package, tmp_path)
    with testing.recorded_compiles() as compiles:
        for size in range(1, 301):
            fresh.fused_softmax(*random_inputs(device, size))
    # At most four tile widths per doubling, each with up to four alignments.
    assert 0 < len(compiles) <= 52
