"""Logits that break a careless softmax."""

from functools import partial

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import output_and_grads
from padded_attn import padded_attention, reference

each_family = pytest.mark.usefixtures("kernels")
# Only calls that are not brief try the optimistic softmax.
pytestmark = pytest.mark.usefixtures("nothing_is_brief")


@each_family
@pytest.mark.parametrize("outlier", [None, 7, 200, 399])
@pytest.mark.parametrize("offset", [-40, 40])
def test_extreme_logits(make_inputs, offset, outlier):
    """All logits are far from 0, and one may be too far above the rest for a softmax without a running maximum."""
    q, k, v = make_inputs(keys=400, heads=(1, 1), dtype=torch.bfloat16, queries=260)
    q[:, 130:, :, 0], k[..., 0] = 64, offset
    if outlier is not None:
        k[:, outlier, :, 0] += 16
    assert_close(padded_attention(q, k, v), reference.padded_attention(q.double(), k.double(), v.double()))


@each_family
@pytest.mark.parametrize("sink", [0, 150])
def test_an_attention_sink(device, make_inputs, sink):
    """One key takes all the weight, so dq and dk nearly vanish. Any rounding error of that weight would swamp them."""
    keys = 1280 if device.type == "cuda" else 400
    q, k, _ = inputs = make_inputs(keys=keys, heads=(1, 1), dtype=torch.bfloat16, queries=keys - 256)
    q[..., 0], k[..., 0], k[:, sink, :, 0] = 8, 0, 24
    grad = torch.randn_like(q)
    actual = output_and_grads(partial(padded_attention, causal=True), inputs, grad)
    exact = [x.double() for x in inputs]
    expected = output_and_grads(partial(reference.padded_attention, causal=True), exact, grad)
    for name, got, wanted in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_close(got, wanted, atol=5e-5, name=name)
    lse = padded_attention(*inputs, causal=True, return_lse=True)[1]
    assert_close(lse, reference.padded_attention(*exact, causal=True, return_lse=True)[1])


@each_family
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 133120), (torch.bfloat16, 1e4), (torch.bfloat16, 3e15), (torch.float16, 6e4)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_logits_give_the_mean(make_inputs, dtype, size, sign):
    """The product of such a score and the scale has a rounding error that no exponential can take."""
    q, k, v = make_inputs(keys=400, heads=(1, 1), dtype=dtype, queries=200)
    out = padded_attention(q.fill_(size), k.fill_(size * sign), v)
    assert_close(out, v.double().mean(1, keepdim=True).expand_as(q))


@pytest.mark.parametrize("size", [1000, 133120])
@each_family
def test_huge_equal_logits_give_the_mean_with_the_keys_split(make_inputs, make_mask, force_splits, launched, size):
    force_splits(3)
    q, k, v = make_inputs(keys=600, heads=(1, 1), dtype=torch.bfloat16, queries=1)
    out = padded_attention(q.fill_(size), k.fill_(size), v, make_mask(600, [(0, 65)]))
    assert_close(out, v[:, :65].double().mean(1, keepdim=True))
    assert "combine_kernel" in launched


@each_family
@pytest.mark.parametrize("size", [30, 1000, 30000])
def test_large_random_logits(make_inputs, size):
    q, k, v = make_inputs(keys=270, heads=(1, 1), dtype=torch.bfloat16)
    inputs, grad = (q * size, k * size, v), torch.randn_like(v)
    actual = output_and_grads(padded_attention, inputs, grad)
    expected = output_and_grads(reference.padded_attention, [x.double() for x in inputs], grad)
    assert_close(actual[0], expected[0])
    # The backward pass gets its weights from a float32 log-sum-exp of about 3 * size^2. See docs/numerics.md.
    if size <= 1000:
        assert_close(actual[3], expected[3], rms=2**-7 + 2**-24 * 3 * size**2)
