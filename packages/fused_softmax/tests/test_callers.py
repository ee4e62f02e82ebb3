"""The forms that real callers use give right results, and the logits are neither copied nor read a second time."""

import pytest
import torch

from fused_softmax import fused_softmax, reference
from fused_softmax._common.launch_cache import prepare_call
from fused_softmax._softmax import launch
from kernel_shared import assert_close
from kernel_shared.testing import output_and_grads, peak_bytes


def triangle_attention(device, rows, size, heads=2):
    """Logits `[1, N, H, S, S]`, a transposed mask, and OpenFold's mask bias and permuted pair bias."""
    logits = torch.randn(1, rows, heads, size, size, device=device, dtype=torch.bfloat16)
    mask = (torch.rand(1, size, rows, device=device) > 0.3).to(logits.dtype).transpose(1, 2)
    pair_bias = logits.new_empty(1, size, size, heads).normal_().permute(0, 3, 1, 2).unsqueeze(1)
    return logits, mask, (1e9 * (mask - 1))[:, :, None, None], pair_bias


FORMS = {
    "two biases": lambda x, mask, mask_bias, pair_bias: (x, None, [mask_bias, pair_bias]),
    "transposed mask": lambda x, mask, mask_bias, pair_bias: (x, mask, [pair_bias]),
    "4-D chunk": lambda x, mask, mask_bias, pair_bias: (x[0, 1:], None, [mask_bias[0, 1:], pair_bias[0]]),
    "slice of heads": lambda x, mask, mask_bias, pair_bias: (x[:, :, 1:], mask, [pair_bias[:, :, 1:]]),
}
EVERY_FORM = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def summed(monkeypatch):
    """The size of each tensor of partial sums that a bias's gradient came from."""
    sizes, partial_sums = [], launch._partial_sums

    def recording(recorder, shape, axis, count, gradients):
        sums = partial_sums(recorder, shape, axis, count, gradients)
        sizes.extend(sums.numel() for _ in gradients)
        return sums

    monkeypatch.setattr(launch, "_partial_sums", recording)
    return sizes


def addresses(*tensors):
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


@EVERY_FORM
def test_in_place_the_kernel_gets_the_callers_own_memory(device, launches, form):
    x, mask, biases = form(*triangle_attention(device, 5, 18))
    expected = reference.fused_softmax(x.double(), mask, [bias.double() for bias in biases])
    eager = reference.fused_softmax(x, mask, biases)
    assert_close(fused_softmax(x, mask, biases, out=x), expected, eager=eager)
    assert launches == [addresses(x, x, mask, *biases, None)[:5]]


@EVERY_FORM
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_in_training_the_kernels_get_the_callers_own_memory(device, launches, summed, form, scale):
    x, mask, biases = form(*triangle_attention(device, 5, 18))
    grad = torch.randn_like(x)

    def run(softmax, *inputs):
        return output_and_grads(lambda x, *biases: softmax(x, mask, biases, scale=scale), inputs, grad)

    output, grad_input, *_ = actual = run(fused_softmax, x, *biases)
    exact = run(reference.fused_softmax, *(tensor.double() for tensor in (x, *biases)))
    for got, plain, wanted in zip(actual, run(reference.fused_softmax, x, *biases), exact, strict=True):
        assert_close(got, wanted, eager=plain)
    forward, backward = launches
    assert forward == addresses(x, output, mask, *biases, None)[:5]
    assert backward[:5] == addresses(output, grad, mask, grad_input, None)
    # Each bias's gradient comes from one of the kernel's two kinds of partial sums.
    assert len([address for address in backward[5:] if address]) == len(summed) == len(biases)


@pytest.mark.usefixtures("full_walks")
@pytest.mark.parametrize("width", [16, 129, 256])
def test_both_bias_gradients_are_summed_inside_the_kernel(device, summed, width):
    x, grad = torch.randn(2, 9, 1, 19, width, device=device)
    biases = [torch.randn(shape, device=device) for shape in ((9, 1, 1, width), (1, 1, 19, width))]
    actual, expected = (
        output_and_grads(lambda x, *biases, f=softmax: f(x, None, biases), [t.to(dtype) for t in (x, *biases)], grad)
        for softmax, dtype in ((fused_softmax, torch.float32), (reference.fused_softmax, torch.float64))
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)
    assert len(summed) == 2 and max(summed) < x.numel() / 4


@pytest.mark.parametrize(
    ("terms_shape", "shape"),
    [
        ((2, 5, 3, 200), (2, 1, 3, 200)),
        ((3, 7, 1, 10, 33), (3, 1, 1, 1, 33)),
        ((3, 2, 4, 5), (1, 2, 1, 5)),
        ((1025, 3), (1, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_finishing_partial_sums(device, monkeypatch, terms_shape, shape, dtype):
    terms, finish = torch.randn(terms_shape, device=device), launch.finish
    monkeypatch.setattr(launch, "finish", lambda recorder, terms, totals, _options: finish(recorder, terms, totals))
    (totals,) = prepare_call(None, f"{launch.__name__}:finish", (terms,), (terms.new_empty(shape, dtype=dtype),), ())(
        terms
    )
    assert totals.dtype == dtype
    assert_close(totals, terms.double().sum_to_size(shape))


@pytest.mark.gpu
@EVERY_FORM
def test_peak_memory_leaves_no_room_for_a_copy(device, form):
    x, mask, biases = form(*triangle_attention(device, 256, 256, heads=4))
    assert peak_bytes(lambda: fused_softmax(x, mask, biases, out=x)) == 0
    grad = torch.randn_like(x)

    def train():
        output_and_grads(lambda x, pair_bias: fused_softmax(x, mask, [*biases[:-1], pair_bias]), (x, biases[-1]), grad)

    # The output, the input's gradient and the partial sums.
    assert peak_bytes(train) < 2.75 * x.nbytes


@pytest.mark.gpu
def test_triangle_attention_at_813_residues_in_place(device):
    x, _, mask_bias, pair_bias = triangle_attention(device, 813, 813, heads=4)
    assert x.numel() > 2**31
    ends = [0, 812]
    eager = reference.fused_softmax(x[:, ends], None, [mask_bias[:, ends], pair_bias])
    expected = reference.fused_softmax(x[:, ends].double(), None, [mask_bias[:, ends].double(), pair_bias.double()])
    assert peak_bytes(lambda: fused_softmax(x, None, [mask_bias, pair_bias], out=x)) == 0
    assert_close(x[:, ends], expected, eager=eager)
