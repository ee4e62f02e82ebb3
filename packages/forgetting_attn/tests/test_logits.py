"""Logits that break a careless softmax."""

import pytest
import torch

from forgetting_attn import forgetting_attn_decode, parallel_forgetting_attn, reference
from forgetting_attn._attention import tuning
from kernel_shared import assert_close
from kernel_shared.testing import output_and_grads

each_family = pytest.mark.usefixtures("kernels")
pytestmark = pytest.mark.usefixtures("nothing_is_brief")


@each_family
def test_one_distant_logit_far_above_the_rest(make_inputs):
    """Too far for a softmax without a running maximum, which must notice and start again."""
    q, k, v, g = make_inputs(keys=400, heads=(2, 2), dtype=torch.bfloat16)
    q[:, 300:, 0, 0], k[..., 0], k[:, 7, 0, 0] = 16, 0, 64
    out = parallel_forgetting_attn(q, k, v, g)
    assert_close(out, reference.parallel_forgetting_attn(q.double(), k.double(), v.double(), g))


@each_family
@pytest.mark.parametrize("offset", [-300, 300])
def test_extreme_logits(make_inputs, offset):
    q, k, v, g = make_inputs(keys=400, heads=(1, 1), dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 8, offset
    out = parallel_forgetting_attn(q, k, v, g)
    assert_close(out, reference.parallel_forgetting_attn(q.double(), k.double(), v.double(), g))


@each_family
@pytest.mark.parametrize("sink", [0, 150])
def test_an_attention_sink(device, make_inputs, check, monkeypatch, kernels, sink):
    """One key takes all the weight, so dq and dk nearly vanish. Any rounding error of that weight would swamp them."""
    keys = 1280 if device.type == "cuda" else 400
    q, k, v, g = make_inputs(keys=keys, heads=(1, 1), dtype=torch.bfloat16, queries=keys - 256, gates=(-0.001, 0))
    q[..., 0], k[..., 0], k[:, sink, :, 0] = 8, 0, 24
    if kernels == "portable" and device.type == "cpu":  # Only these rows do without a running maximum.
        monkeypatch.setattr(tuning, "PORTABLE_FORWARD", tuning.HOPPER_FORWARD)
    check((q, k, v, g), atol=5e-5)


HUGE = pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 133120), (torch.bfloat16, -3e15), (torch.float16, -6e4)]
)


@each_family
@HUGE
def test_huge_equal_logits_give_the_mean(make_inputs, dtype, size):
    q, k, v, g = make_inputs(keys=400, heads=(1, 1), dtype=dtype)
    out = parallel_forgetting_attn(q.fill_(abs(size)), k.fill_(size), v, g.zero_())
    assert_close(out, v.double().cumsum(1) / torch.ones_like(v, dtype=torch.float64).cumsum(1))


@HUGE
def test_huge_equal_logits_give_the_mean_when_decoding(device, make_inputs, dtype, size):
    q, k, v, g = make_inputs(keys=600, heads=(1, 1), dtype=dtype, queries=1)
    out = forgetting_attn_decode(q.fill_(abs(size)), k.fill_(size), v, g.zero_(), torch.tensor([600], device=device))
    assert_close(out, v.double().mean(1, keepdim=True))


@each_family
@pytest.mark.parametrize("size", [30, 1000, 30000])
def test_large_random_logits(make_inputs, size):
    q, k, v, g = make_inputs(keys=270, heads=(1, 1), dtype=torch.bfloat16)
    inputs, grad = (q * size, k * size, v, g), torch.randn_like(v)
    actual = output_and_grads(parallel_forgetting_attn, inputs, grad)
    expected = output_and_grads(reference.parallel_forgetting_attn, [x.double() for x in inputs], grad)
    assert_close(actual[0], expected[0])
    # The backward pass gets its weights from a float32 log-sum-exp of about 3 * size^2. See docs/numerics.md.
    if size <= 1000:
        assert_close(actual[3], expected[3], rms=2**-7 + 2**-24 * 3 * size**2)
