"""Outputs and gradients match eager PyTorch and the float64 reference, in every form."""

import math

import pytest
import torch

from fused_softmax import fused_softmax, reference
from fused_softmax._softmax import tuning
from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads, scrambled, spread_out

EAGER_TOLERANCE = {torch.float32: 1e-6, torch.float16: 2e-4, torch.bfloat16: 1e-3}
STREAMED = tuning.LONGEST_HELD_ROW + 1
BOTH_KERNELS = pytest.mark.parametrize("width", [7, STREAMED])
INF, NAN = math.inf, math.nan


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def random_mask(device, *shape):
    return torch.rand(shape, device=device) > 0.3


def alphafold_inputs(device, shape, dtype=torch.float32):
    batch, sequences, *rest = shape
    x, bias = (torch.randn(batch, count, *rest, device=device, dtype=dtype) for count in (sequences, 1))
    return x, random_mask(device, batch, sequences, shape[-1]), bias


def run(function, x, mask, biases, grad, **options):
    return output_and_grads(lambda x, *biases: function(x, mask, biases, **options), (x, *biases), grad)


def assert_matches_reference(x, mask, *biases, grad=None, scale=1.0):
    grad = torch.randn(x.shape, device=x.device, dtype=x.dtype) if grad is None else grad
    actual = run(fused_softmax, x, mask, biases, grad, scale=scale, backend="triton")
    eager = run(reference.fused_softmax, x, mask, biases, grad, scale=scale)
    exact = run(reference.fused_softmax, x.double(), mask, [bias.double() for bias in biases], grad, scale=scale)
    names = ("output", "input gradient", "first bias gradient", "second bias gradient")
    for name, got, plain, wanted in zip(names, actual, eager, exact, strict=False):
        assert got.dtype == plain.dtype
        # Every gradient comes from the rounded output, so a float32 bias's is no more exact than the input's dtype.
        assert_close(got.to(x.dtype), wanted, eager=plain, name=name)


@pytest.mark.parametrize("dtype", EAGER_TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [31, 32, 128, 129, 256, 259, 512, 700, 1024])
def test_required_accuracy_against_eager(device, backend, size, dtype):
    # The interpreter takes a few rows of each width.
    shape = (1, 8, 4, size, size) if device.type == "cuda" or size <= 32 else (1, 8, 1, 2, size)
    x, grad = torch.rand(2, *shape, device=device, dtype=dtype)
    bias = torch.rand_like(x[:, :1])
    mask = (torch.rand(1, 8, size, device=device) > 0.1).to(dtype)

    def eager(x, bias):
        return (x + bias).masked_fill(mask[:, :, None, None] == 0, -INF).softmax(-1)

    actual = run(fused_softmax, x, mask, [bias], grad, backend=backend)
    for got, wanted in zip(actual, output_and_grads(eager, (x, bias), grad), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, dtype)
        assert (got.double() - wanted.double()).abs().max() < EAGER_TOLERANCE[dtype]


@pytest.mark.parametrize("width", [1, 2, 3, 12, 65, 160, 161, 192, 194, 384, 1500, 8192, 8194, 10240, 2**17 + 8])
def test_row_lengths(device, width):
    assert_matches_reference(*alphafold_inputs(device, (1, 2, 1, 3 if width < 2000 else 1, width), torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 67, 4, 256, 256), (2, 33, 4, 259, 259), (1, 1025, 8, 32, 32)])
@pytest.mark.reruns
def test_long_walks_are_right_and_repeatable(device, shape):
    x, mask, bias = alphafold_inputs(device, shape, torch.bfloat16)
    mask[:, 5] = False
    assert_matches_reference(x, mask, bias)
    first = run(fused_softmax, x, mask, [bias], x)
    for _ in range(20):
        assert_same_bits(run(fused_softmax, x, mask, [bias], x), first)


@pytest.mark.parametrize(
    ("shape", "mask_shape", "bias_shapes"),
    [
        ((7,), None, []),
        ((7,), (7,), [(7,)]),
        ((5, 7), None, [(7,), (5, 7)]),
        ((2, 3, 2, 4, 7), (2, 7), [(2, 3, 2, 4, 7), (2, 3, 2, 4, 7)]),
        ((2, 3, 2, 4, 7), (1, 1, 1, 4, 7), [(2, 1, 1, 4, 7), (2, 1, 7)]),
        ((2, 3, 2, 4, 7), (2, 3, 1), [(2, 1, 2, 4, 7), (2, 3, 1, 1, 7)]),
        ((2, 2, 2, 2, 2, 2, 7), (2, 1, 2, 7), [(2, 1, 2, 1, 2, 1, 7)]),
        ((2, 2, STREAMED), (2, STREAMED), [(2, STREAMED), (2, 2, STREAMED)]),
    ],
    ids=str,
)
def test_ranks_and_broadcasting(device, shape, mask_shape, bias_shapes):
    mask = None if mask_shape is None else random_mask(device, *mask_shape)
    biases = [torch.randn(each, device=device) for each in bias_shapes]
    assert_matches_reference(torch.randn(shape, device=device), mask, *biases, scale=-0.7 if mask_shape else 1.0)


@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_a_bias_that_is_constant_along_rows_changes_nothing(device, backend, shape):
    x, grad = torch.randn(2, 3, 7, device=device)
    output, _, grad_bias = run(fused_softmax, x, None, [torch.randn(shape, device=device)], grad, backend=backend)
    assert_close(output, x.double().softmax(-1))
    assert_close(grad_bias, torch.zeros(shape), atol=1e-6)


@pytest.mark.parametrize("named", [0, 1, 2])
def test_a_mask_of_lower_rank_names_the_leading_axes(device, backend, named):
    x = torch.randn(3, 3, 3, 3, 7, device=device)
    mask = random_mask(device, *(3,) * named, 7)
    mask[..., 0] = True
    hidden = ~mask.view(*(3,) * named, *(1,) * (4 - named), 7)
    assert_close(fused_softmax(x, mask, backend=backend), x.double().masked_fill(hidden, -INF).softmax(-1))


@pytest.mark.parametrize(
    ("dtype", "true"), [(torch.uint8, 255), (torch.int32, -1), (torch.int64, 1 << 32), (torch.float64, 1e-300)]
)
def test_any_nonzero_mask_value_is_visible(device, backend, dtype, true):
    mask = torch.tensor([true, 0, true, 0], dtype=dtype, device=device)
    assert fused_softmax(torch.zeros(4, device=device), mask, backend=backend).tolist() == [0.5, 0, 0.5, 0]


@pytest.mark.parametrize("size", [9, on_gpu(136)])
@pytest.mark.quick
def test_openfold_form(device, size):
    x = torch.randn(1, size, 2, size, size, device=device, dtype=torch.bfloat16)
    mask = random_mask(device, 1, size, size).transpose(1, 2)
    mask_bias = torch.randn(1, size, 1, 1, size, device=device)
    pair_bias = torch.randn(1, size, size, 2, device=device, dtype=x.dtype).permute(0, 3, 1, 2).unsqueeze(1)
    assert_matches_reference(x, mask, mask_bias, pair_bias, scale=0.3)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (1, 2)])
def test_only_some_gradients(device, wanted):
    x, mask, pair_bias = alphafold_inputs(device, (1, 3, 2, 4, 7))
    inputs, grad = (x, pair_bias, torch.randn(1, 3, 1, 1, 7, device=device)), torch.randn_like(x)
    expected = run(reference.fused_softmax, x.double(), mask, [bias.double() for bias in inputs[1:]], grad)[1:]
    leaves = [inputs[index].requires_grad_() for index in wanted]
    gradients = torch.autograd.grad(fused_softmax(x, mask, inputs[1:], backend="triton"), leaves, grad)
    for index, gradient in zip(wanted, gradients, strict=True):
        assert_close(gradient, expected[index])


def test_logits_are_rounded_as_in_eager(device, backend):
    # In bfloat16, 256 + 1 is 256, and 3 * 171 is 512.
    x, bias = torch.tensor([[256, 256], [1, 0]], device=device, dtype=torch.bfloat16)
    assert fused_softmax(x, None, bias, backend=backend).tolist() == [0.5, 0.5]
    assert fused_softmax(x, None, bias.float(), backend=backend).tolist() == pytest.approx([0.7311, 0.2689], abs=2e-3)
    x, bias = x.new_tensor([[171, 0], [-512, 0]])
    assert fused_softmax(x, None, bias, scale=3, backend=backend).tolist() == [0.5, 0.5]


def test_a_float32_bias_does_not_overflow_float16(device, backend):
    x = torch.zeros(2, device=device, dtype=torch.float16)
    assert fused_softmax(x, None, torch.full((2,), -1e9, device=device), backend=backend).tolist() == [0.5, 0.5]


@BOTH_KERNELS
@pytest.mark.parametrize(
    ("x", "scale", "biases"),
    [
        ([-17, -18, -20, -19], 1, [-65504]),
        ([20, 19, 17, 18], 1, [65504]),
        ([-17, -18, -20, -19], 1, [-65504, -65504]),
        ([-1017, -1018, -1020, -1019], 1, [-65504, 65504]),
        ([-1024] * 4, 128, [[3, 2, 0, 1]]),
    ],
    ids=["below", "above", "twice", "there and back", "scaled"],
)
def test_rounding_the_logits_does_not_overflow_float16(device, backend, width, x, scale, biases):
    def padded(values):
        row = torch.full((width,), -INF, device=device, dtype=torch.float16)
        row[:4] = torch.tensor(values)
        return row

    x, *biases = map(padded, (x, *biases))
    grad = torch.randn_like(x)
    actual = run(fused_softmax, x, None, biases, grad, scale=scale, backend=backend)
    assert actual[0][:4].tolist() == pytest.approx([0.644, 0.237, 0.032, 0.087], abs=1e-3)
    expected = run(reference.fused_softmax, x.double(), None, [bias.double() for bias in biases], grad, scale=scale)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)


def test_hiding_is_not_a_finite_penalty(device, backend):
    x, mask = torch.tensor([[-20000.0, -20001, 5], [1, 1, 0]], device=device)
    output = fused_softmax(x, mask, backend=backend).tolist()
    assert output == [pytest.approx(0.7311, abs=1e-4), pytest.approx(0.2689, abs=1e-4), 0]


def test_padding_lanes_stay_out_of_the_gradient(device, backend):
    x, grad = torch.tensor([[0.0, 0, 0], [1, 0, 0]], device=device)
    assert run(fused_softmax, x, None, [], grad, backend=backend)[1].tolist() == pytest.approx([2 / 9, -1 / 9, -1 / 9])


def test_whole_blocks_of_minus_infinity(device, backend):
    x = torch.full((131072,), -INF, device=device)
    x[-2:] = 0
    assert_same_bits(fused_softmax(x, backend=backend), (x == 0) * 0.5)


def test_each_sample_has_its_own_bias(device, backend):
    x, bias = torch.zeros(2, 2, 1, 1, 2, 3, device=device)
    bias[1, ..., 2] = 1
    output = fused_softmax(x, None, bias, backend=backend)
    assert output.flatten().tolist() == pytest.approx([1 / 3] * 6 + [0.2119, 0.2119, 0.5761] * 2, abs=1e-4)


@BOTH_KERNELS
@pytest.mark.parametrize("poison", [NAN, INF])
def test_hidden_positions_have_no_effect(device, backend, width, poison):
    x, bias, grad = torch.randn(3, 2, width, device=device)
    mask = random_mask(device, 2, width)
    mask[:, :2] = mask.new_tensor([True, False])
    clean = run(fused_softmax, x, mask, [bias], grad, backend=backend)
    x, bias, grad = (tensor.where(mask, poison) for tensor in (x, bias, grad))
    assert_same_bits(run(fused_softmax, x, mask, [bias], grad, backend=backend), clean)
    assert not any(tensor[~mask].any() for tensor in clean)


@pytest.mark.parametrize("width", [7, 129, STREAMED])
def test_a_wholly_hidden_row_is_uniform_and_has_no_gradient(device, backend, width):
    x, bias, grad = torch.randn(3, 2, width, device=device)
    x[0, 0] = NAN
    mask = torch.zeros(2, width, device=device, dtype=torch.bool)
    mask[1, -1] = True
    output, grad_input, grad_bias = run(fused_softmax, x, mask, [bias], grad, backend=backend)
    assert_close(output[0], torch.full((width,), 1 / width))
    assert_same_bits(output[1], mask[1].float())
    assert not grad_input.any() and not grad_bias.any()


@BOTH_KERNELS
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.filterwarnings("ignore:All-NaN:RuntimeWarning")
def test_non_finite_values_behave_as_in_torch(device, backend, width, masked):
    x, grad = torch.randn(2, 6, width, device=device)
    x[0, 1], x[1, 1], x[2, 1], x[3], x[4] = NAN, INF, -INF, -INF, NAN
    shown = width - masked
    mask = (torch.arange(width, device=device) < shown).repeat(6, 1) if masked else None
    expected = output_and_grads(lambda x: x.softmax(-1), [x[:, :shown].double()], grad[:, :shown])
    for got, wanted in zip(run(fused_softmax, x, mask, [], grad, backend=backend), expected, strict=True):
        assert_close(got[:, :shown], wanted)
        assert not got[:, shown:].any()


def peaked_rows(device, dtype, width):
    x, grad = torch.randn(2, 4, width, device=device, dtype=dtype)
    bias = torch.zeros(4, width, device=device)
    bias[:, 0] = math.log(width) + torch.arange(4, 8, device=device)
    return x, bias, grad


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 65), (torch.bfloat16, STREAMED), (torch.float16, 65)])
def test_gradients_beside_a_weight_near_one(device, dtype, width):
    """That weight's rounding error is as large as its gradient. After a float32 bias, eager PyTorch has none."""
    x, bias, grad = peaked_rows(device, dtype, width)
    assert_matches_reference(x, None, bias, grad=grad)


def test_subnormal_weights_lose_only_their_own_rounding(device):
    """In a long fp16 row, a weight near 1 leaves the others subnormal: a limit that docs/numerics.md states."""
    x, bias, grad = peaked_rows(device, torch.float16, STREAMED)
    x[:, 0] = 0
    output, actual, _ = run(fused_softmax, x, None, [bias], grad)
    weights = output.double() / output.double().sum(-1, keepdim=True)
    assert_close(actual, weights * (grad - (weights * grad).sum(-1, keepdim=True)))


@pytest.mark.parametrize("shape", [(2, 3, 2, 3, 16), (1, 2, 1, 1, STREAMED)])
def test_any_strides(device, shape):
    x, mask, bias = map(scrambled, alphafold_inputs(device, shape))
    assert_matches_reference(x, mask, bias, grad=scrambled(torch.randn(shape, device=device)))


@pytest.mark.parametrize(("start", "pitch"), [(0, 34), (0, 36), (1, 40)])
def test_slices_of_wider_rows(device, start, pitch):
    x, mask, bias = alphafold_inputs(device, (1, 3, 2, 5, pitch), torch.float16)
    assert_matches_reference(*(tensor[..., start : start + 32] for tensor in (x, mask, bias)))


def test_only_the_mask_and_bias_are_misaligned(device):
    x, _, _ = alphafold_inputs(device, (1, 3, 2, 5, 32), torch.float16)
    _, mask, bias = alphafold_inputs(device, (1, 3, 2, 5, 33), torch.float16)
    assert_matches_reference(x, mask[..., :32], bias[..., :32])


def test_expanded_views(device):
    x, mask, bias = alphafold_inputs(device, (1, 3, 2, 4, 7))
    grad = torch.randn(7, device=device).expand_as(x)
    assert_matches_reference(x[:, :, :1].expand_as(x), mask, bias.expand_as(x), grad=grad)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_int32(device, axis):
    x, bias = (torch.randn(3, count, 3, 3, device=device, dtype=torch.float16) for count in (3, 1))
    mask = random_mask(device, 3, 3)
    expected = reference.fused_softmax(x.double(), mask, bias.double())
    eager = reference.fused_softmax(x, mask, bias)
    far = spread_out(x, axis)
    assert_close(fused_softmax(far, mask, bias, out=far, backend="triton"), expected, eager=eager)


def test_gradient_offsets_beyond_int32(device):
    x, grad = torch.randn(2, 3, 7, device=device, dtype=torch.float16)
    assert_matches_reference(x, None, grad=spread_out(grad, 0))


@pytest.mark.gpu
def test_more_than_2_31_elements(device):
    x, mask, bias = alphafold_inputs(device, (1, 816, 4, 816, 816), torch.bfloat16)
    ends = [0, 815]
    eager = reference.fused_softmax(x[:, ends], mask[:, ends], bias)
    expected = reference.fused_softmax(x[:, ends].double(), mask[:, ends], bias.double())
    assert_close(fused_softmax(x, mask, bias, out=x)[:, ends], expected, eager=eager)


@pytest.mark.gpu
def test_gradient_of_more_than_2_31_elements(device):
    row, grad = torch.randn(2, 1024, device=device, dtype=torch.bfloat16)
    shape = (2**21 + 1, 1024)
    _, gradient = run(fused_softmax, row.expand(shape), None, [], grad.expand(shape))
    assert_close(gradient[-1], run(reference.fused_softmax, row.double(), None, [], grad)[1])


@pytest.mark.gpu
def test_batch_times_heads_above_65535(device):
    assert_matches_reference(*alphafold_inputs(device, (2048, 2, 32, 1, 7)))
    assert_matches_reference(*alphafold_inputs(device, (70000, 2, 1, 2, 256), torch.bfloat16))


@pytest.mark.parametrize("shape", [(1, 0, 2, 3, 4), (1, 2, 2, 0, 4), (1, 2, 2, 3, 0)])
def test_empty(device, shape):
    x, mask, bias = alphafold_inputs(device, shape)
    actual = run(fused_softmax, x, mask, [bias], x, backend="triton")
    assert_same_bits(actual, [x, x, torch.zeros_like(bias)])


@pytest.mark.usefixtures("full_walks")
@pytest.mark.parametrize(
    "width", [row.widest for row in tuning.PORTABLE] + [row.widest - 1 for row in tuning.PORTABLE_UNALIGNED]
)
def test_every_tile_row(device, width):
    shape = (1, 5, 1, 6, width) if width <= 1024 else (1, 2, 1, 1, width)
    assert_matches_reference(*alphafold_inputs(device, shape, torch.bfloat16))


@pytest.mark.parametrize("width", [5, 9, 17, 33, 47, 55, 813])
def test_odd_rows_of_three_to_seven_chunks(device, width):
    assert_matches_reference(*alphafold_inputs(device, (1, 3, 1, 5, width), torch.bfloat16))


@pytest.mark.usefixtures("full_walks")
@pytest.mark.parametrize(
    "tiles",
    [
        tuning.Tiles(thread_elements=8, loads="prefetched", most_steps=3),
        tuning.Tiles(thread_elements=16, loads="plain", most_steps=3, warps=2),
    ],
)
def test_walks_of_unequal_length(device, monkeypatch, tiles):
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: tiles)
    x, mask, bias = alphafold_inputs(device, (2, 7, 1, 9, 144))
    mask[:, 4] = False
    assert_matches_reference(x, mask, bias, torch.randn(2, 7, 1, 1, 144, device=device))
