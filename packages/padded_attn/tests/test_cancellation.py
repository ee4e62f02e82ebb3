"""Gradients whose terms nearly cancel, so that the output's rounding would swamp them."""

import pytest
import torch

from kernel_shared.testing import output_and_grads
from padded_attn import padded_attention


@pytest.fixture
def make_alike(make_inputs):
    def make(**sizes):
        """The values differ by only a few steps of bf16."""
        q, k, v = make_inputs(dtype=torch.bfloat16, **sizes)
        return [q, k, 1 + v / 64]

    return make


@pytest.mark.parametrize("keys", [2, 8])
@pytest.mark.usefixtures("kernels")
def test_few_keys(make_alike, check, keys):
    check(make_alike(keys=keys, queries=150))


def test_few_keys_with_five_matmuls(make_alike, check, force_fused_backward):
    force_fused_backward()
    check(make_alike(keys=3, queries=150, heads=(1, 1)))


@pytest.mark.usefixtures("nothing_is_brief")
def test_few_features_and_masks(make_alike, make_mask, check):
    mask = make_mask(150, [(3, 70), (90, 140)], [])
    check(make_alike(batch=2, sizes=(16, 2)), mask, query_mask=mask, causal=True)


def test_few_keys_with_options(make_inputs, make_options, check_options):
    q, k, _ = inputs = make_inputs(2, 8, dtype=torch.bfloat16, queries=70)
    check_options(inputs, **make_options(("key_mask", "softcap", "sinks", "bias", "dropout_p"), q, k))


@pytest.mark.parametrize("shape", [(1,), (2, 150, 1)])
def test_a_bias_that_all_keys_share_has_no_gradient(make_alike, device, shape):
    q, k, v = make_alike()
    bias, grad = torch.randn(shape, device=device), torch.randn_like(q)
    grad_bias = output_and_grads(lambda x: padded_attention(q, k, v, bias=x, backend="triton"), [bias], grad)[1]
    assert grad_bias.abs().max() < 2e-4
