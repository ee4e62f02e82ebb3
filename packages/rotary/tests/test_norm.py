"""`rms_norm_rotary` equals PyTorch's `rms_norm` followed by the rotation, in float64."""

import pytest
import torch
from torch.nn.functional import rms_norm

from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits, output_and_grads, scrambled, spread_out
from rotary import reference, rms_norm_rotary
from rotary._norm import tuning


def random_inputs(device, lead=(2, 5), heads=(4, 2), size=32, width=32, dtype=torch.bfloat16):
    shapes = [*((*lead, count, size) for count in heads), (size,), (size,), *[(*lead[-2:], width)] * 2]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def in_two_steps(q, k, q_weight, k_weight, cos, sin, eps=1e-6, complex_mode=False, backend=None):
    q, k = (rms_norm(x, weight.shape, weight, eps) for x, weight in ((q, q_weight), (k, k_weight)))
    return reference.apply_rotary_pos_emb(q, k, cos, sin, complex_mode=complex_mode)


def train_step(function, inputs, grad, **options):
    return output_and_grads(lambda *x: torch.cat(function(*x, *inputs[4:], **options), -2), inputs[:4], grad)


def check(inputs, function=rms_norm_rotary, **options):
    grad = torch.randn_like(torch.cat(inputs[:2], -2))
    expected = train_step(in_two_steps, [x.double() for x in inputs], grad, **options)
    actual = train_step(function, inputs, grad, **options)
    for name, got, wanted in zip(("out", "dq", "dk", "dq_weight", "dk_weight"), actual, expected, strict=True):
        assert_close(got, wanted, name=name)


@pytest.mark.parametrize(
    ("size", "width", "complex_mode", "dtype"),
    [
        (128, 128, False, torch.bfloat16),
        (80, 20, False, torch.float16),
        (64, 32, True, torch.bfloat16),
        (7, 2, True, torch.float32),
        (512, 512, False, torch.float32),
    ],
)
def test_outputs_and_gradients(device, backend, size, width, complex_mode, dtype):
    check(random_inputs(device, (2, 9), (7, 1), size, width, dtype), complex_mode=complex_mode, backend=backend)


@pytest.mark.gpu
@pytest.mark.reruns
@pytest.mark.quick
def test_full_size_repeats_its_bits(device):
    inputs = random_inputs(device, (1, 4099), (32, 8), 128, 128)
    check(inputs)
    grad = torch.cat(inputs[:2], -2)
    assert_same_bits(train_step(rms_norm_rotary, inputs, grad), train_step(rms_norm_rotary, inputs, grad))


@pytest.mark.parametrize("eps", [0, 0.5])
def test_eps(device, eps):
    check(random_inputs(device), eps=eps)


def test_large_fp16_values_and_float32_weights(device):
    q, k, q_weight, k_weight, cos, sin = random_inputs(device, dtype=torch.float16)
    check([q * 1000, k * 1000, q_weight.float(), k_weight.float(), cos.float(), sin.float()])


@pytest.mark.parametrize("lead", [(5,), (2, 3, 5)])
def test_any_strides_and_ranks(device, lead):
    check([scrambled(x) for x in random_inputs(device, lead)])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (1, 0, 2, 3, 4), (0, 1, 3, 2, 4)])
def test_five_axes_in_other_orders(device, order, traced):
    q, k, *others = random_inputs(device, (2, 3, 5))
    states = [x.permute(order).contiguous().permute(order) for x in (q, k)]
    check([*states, *others], testing.compiled(rms_norm_rotary) if traced else rms_norm_rotary)


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_without_keys(device, traced):
    q, _, weight, _, cos, sin = random_inputs(device)

    def run(function, q, weight):
        return output_and_grads(lambda q, weight: function(q, None, weight, None, cos, sin)[0], (q, weight), q)

    actual = run(testing.compiled(rms_norm_rotary) if traced else rms_norm_rotary, q, weight)
    for got, wanted in zip(actual, run(reference.rms_norm_rotary, q.double(), weight.double()), strict=True):
        assert_close(got, wanted)


def test_offsets_beyond_int32(device):
    q, *others = random_inputs(device, (2, 3))
    check([spread_out(q, 1), *others])


@pytest.mark.parametrize(("lead", "heads"), [((0,), (4, 2)), ((2, 5), (4, 0))])
def test_empty(device, lead, heads):
    check(random_inputs(device, lead, heads))


@pytest.mark.parametrize("with_keys", [True, False])
def test_repeated_inference(device, with_keys):
    for eps in (0.1, 0.1, 3.0):
        q, k, q_weight, k_weight, cos, sin = inputs = random_inputs(device)
        k, k_weight = (k, k_weight) if with_keys else (None, None)
        q_out, k_out = rms_norm_rotary(q, k, q_weight, k_weight, cos, sin, eps)
        expected = in_two_steps(*(x.double() for x in inputs), eps)
        assert_close(q_out, expected[0])
        if with_keys:
            assert_close(k_out, expected[1])
        else:
            assert k_out is None


@pytest.mark.parametrize(
    ("tiles", "backward"),
    [
        (tuning.HOPPER, tuning.HOPPER_BACKWARD),
        (tuning.PORTABLE, tuning.PORTABLE_BACKWARD),
    ],
)
def test_every_tile_row(device, monkeypatch, tiles, backward):
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: tiles)
    monkeypatch.setattr(tuning, "select_backward", lambda _: backward)
    check(random_inputs(device, (2, 19), (7, 1), 128, 128))


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(rms_norm_rotary)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(random_inputs(device, (2, tokens)), compiled)


def test_a_second_derivative_is_refused(device):
    q, *others = random_inputs(device)
    (grad,) = torch.autograd.grad(rms_norm_rotary(q.requires_grad_(), *others)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.gpu
def test_graph_replay_sees_new_inputs(device):
    inputs = random_inputs(device)
    grad = torch.cat(inputs[:2], -2)
    graph, result = testing.captured(lambda: train_step(rms_norm_rotary, inputs, grad))
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    assert_same_bits(result, train_step(rms_norm_rotary, inputs, grad))


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (1, lambda _: None, ValueError, "k_weight must be None when k is None"),
        (2, lambda x: x[:8], ValueError, r"q_weight must have shape \[D\] = \[32\], got \[8\]"),
        (2, torch.Tensor.double, TypeError, "q_weight must have dtype"),
        (3, lambda _: None, TypeError, "k_weight must be a tensor"),
        (4, torch.Tensor.requires_grad_, ValueError, "must not require a gradient"),
        (6, lambda _: -1.0, ValueError, "eps must be at least 0"),
        (6, torch.tensor, TypeError, "eps must be a Python number"),
    ],
)
def test_refusals(device, index, change, error, message):
    arguments = [*random_inputs(device), 1e-6]
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        rms_norm_rotary(*arguments)
