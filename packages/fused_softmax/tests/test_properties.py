"""Random shapes, strides, dtypes, masks and biases, against the reference."""

import torch

from fused_softmax import fused_softmax, pair_bias_attention, reference
from fused_softmax._pair_bias import tuning
from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads

WIDTHS = [(1, 16), (17, 64), (8193, 9000), (65, 300), (301, 1100), (1101, 8192), (16385, 20000)]


def test_softmax(draws, device):
    dtype = draws.form(torch.float16, torch.bfloat16, torch.float32)
    width = draws.integer(*WIDTHS[draws.form_number % len(WIDTHS)])
    longest = 12 if device.type == "cuda" and width <= 1100 else 3
    shape = [*(draws.integer(1, longest) for _ in range(draws.form(1, 2, 3, 4, 4))), width]

    def broadcast_shape():
        return [*(draws.form(size, 1) for size in shape[:-1]), draws.form(width, width, width, 1)]

    x, grad = draws.relaid(*torch.randn(2, *shape, device=device, dtype=dtype))
    biases = [torch.randn(broadcast_shape(), device=device) for _ in range(draws.form(0, 1, 1, 2))]
    biases = draws.relaid(*(bias.to(draws.form(dtype, dtype, torch.float32)) for bias in biases))
    mask = torch.rand(broadcast_shape(), device=device) < draws.choice(0.05, 0.5, 0.9, 1)
    mask = draws.form(None, *draws.relaid(*(mask.to(kind) for kind in (torch.bool, torch.int64, dtype))))
    if mask is not None:
        x.masked_fill_(mask == 0, torch.nan)
    scale = draws.choice(1.0, 0.125, -0.7)

    def run(function, *inputs, **options):
        return output_and_grads(lambda x, *biases: function(x, mask, biases, scale=scale, **options), inputs, grad)

    actual, eager = run(fused_softmax, x, *biases, backend="triton"), run(reference.fused_softmax, x, *biases)
    exact = run(reference.fused_softmax, *(each.double() for each in (x, *biases)))
    for index, (got, plain, wanted) in enumerate(zip(actual, eager, exact, strict=True)):
        if index >= 2 and got.shape[-1] == 1:  # Softmax ignores a constant, so only rounding is left.
            assert got.abs().max() <= torch.finfo(dtype).eps * 8 * (x.numel() / width / got.numel()) ** 0.5
        else:
            assert_close(got.to(dtype), wanted, eager=plain, name=f"result {index}")
    assert_same_bits(fused_softmax(x, mask, biases, scale=scale, out=x, backend="triton"), actual[0])


def test_pair_bias_attention(draws, device, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_PIPELINED_LOGITS", 0)
    dtype, size = draws.form(torch.float16, torch.bfloat16, torch.float32), draws.form(1, 8, 16, 24, 32, 32, 48, 128)
    longest, most = (400, 40) if device.type == "cuda" else (100, 2)
    rows = [*draws.form([], [draws.integer(1, 2)]), draws.integer(1, most)]
    heads, queries, keys = draws.form(1, 2), draws.integer(1, longest), draws.integer(2, longest)
    tokens = draws.relaid(*(torch.randn(*rows, heads, n, size, device=device).to(dtype) for n in (queries, keys, keys)))
    (bias,) = draws.relaid(torch.randn(*rows[:-1], 1, heads, queries, keys, device=device))
    real = torch.rand(*rows, keys, device=device) < draws.choice(0.02, 0.5, 0.9, 1)
    mask, mask_bias = draws.form((None, []), (real, []), (None, [torch.where(real, 0, -1e9)[..., None, None, :]]))
    inputs, grad = (*tokens, bias.to(draws.form(dtype, torch.float32))), torch.randn_like(tokens[0])

    def run(function, *tensors, **options):
        return output_and_grads(lambda *x: function(*x[:3], [*mask_bias, x[3]], mask, **options), tensors, grad)

    actual = run(pair_bias_attention, *inputs, backend="triton")
    expected = run(reference.pair_bias_attention, *(x.double() for x in inputs))
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        # Where a query sees one key, all but dv cancel to zero.
        assert_close(got.to(dtype), wanted, atol=torch.finfo(dtype).eps / 16 + 1e-5, name=f"result {index}")
