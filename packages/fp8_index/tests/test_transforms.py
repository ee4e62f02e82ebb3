"""Under each of PyTorch's transforms, a call matches the reference or is refused by name."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fp8_index import fp8_index, fp8_index_topk, write_cache
from fp8_index.integrations.deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits
from kernel_shared import transforms
from kernel_shared.testing import assert_same_bits
from kernel_shared.transforms import assert_refused

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS
FP8 = torch.float8_e4m3fn


@pytest.fixture
def weights(device):
    return torch.randn(2, 4, device=device)


def operands(weights):
    """Two queries, and one page of 16 keys."""
    values = torch.arange(24 * 32, device=weights.device).cos().to(FP8).view(24, 32)
    steps = torch.arange(2, device=weights.device)
    batch = (2 * steps, 16 * steps[1:], steps[None, :1])
    return values[:8].view(2, 4, 32), weights, values[None, 8:], torch.ones(1, 16, device=weights.device), *batch


def score(weights, backend):
    return fp8_index(*operands(weights), backend=backend)[:, :4]


def score_flat(weights, backend):
    q, _, k, k_s, _, length, _ = operands(weights)
    return fp8_mqa_logits(q, (k[0], k_s[0]), weights, 0 * length.repeat(2), length.repeat(2), backend=backend)[:, :4]


def score_packed(weights, backend):
    q, *_, length, table = operands(weights)
    cache = torch.full((1, 16, 1, 36), 60, dtype=torch.uint8, device=q.device)
    return fp8_paged_mqa_logits(q[None], cache, weights, length, table, None, 16, backend=backend)[:, :4]


def select(weights, backend):
    return weights * fp8_index_topk(*operands(weights), 4, backend=backend).sort().values


def write(weights, backend):
    k = weights.repeat(1, 8)
    k_cache, k_s_cache = k.new_zeros((1, 16, 32), dtype=FP8), k.new_zeros((1, 16))
    write_cache(k, k_cache, k_s_cache, torch.arange(2, device=k.device) * 5, backend=backend)
    return k_cache.float() * k_s_cache[..., None]


@pytest.mark.parametrize("function", [score, score_flat, score_packed])
def test_derivatives_of_the_scores_are_refused(weights, function):
    assert_refused(transforms.dual_tensor, function, weights, "no forward-mode derivative")
    with pytest.raises(NotImplementedError, match="no gradient; pass backend='reference'"):
        transforms.grad_of_vmap(partial(function, backend="triton"), weights)


def test_scoring_without_a_tangent_works_in_forward_mode(weights):
    expected = weights.sin().cos() * score(weights, "triton")
    assert_same_bits(transforms.jvp_of_another_tensor(partial(score, backend="triton"), weights), expected)


def test_a_selection_is_a_constant_in_forward_mode(weights):
    assert_same_bits(*(transforms.jvp(partial(select, backend=name), weights) for name in ("triton", "reference")))


def test_a_selection_is_a_constant_in_the_backward_pass(weights):
    weights.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(select(weights, name).sum(), weights) for name in ("triton", "reference")))


def test_vmap_does_not_write_every_sample_to_one_cache(device):
    k_cache, k_s_cache = torch.zeros(1, 16, 32, dtype=FP8, device=device), torch.zeros(1, 16, device=device)
    slots = torch.arange(2, device=device)
    with pytest.raises(ValueError, match="vmap must map over k_cache"):
        torch.vmap(lambda k: write_cache(k, k_cache, k_s_cache, slots, backend="triton") or k)(
            torch.ones(3, 2, 32, device=device)
        )
    assert not k_s_cache.any()


def test_a_cache_that_needs_a_gradient(device):
    def write_scales(scales):
        k_cache = torch.zeros(1, 16, 32, dtype=FP8, device=device)
        k = torch.full((1, 32), 896.0, device=device)
        write_cache(k, k_cache, scales, torch.tensor([3], device=device), backend="triton")
        return scales.sum()

    scales = torch.zeros(1, 16, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no gradient; pass backend='reference'"):
        torch.func.grad(lambda scales: write_scales(scales.clone()))(scales)
    with FlopCounterMode(display=False):  # Any mode sends the call through the operator.
        assert write_scales(scales).item() == pytest.approx(2)


def test_vmap_writes_each_cache(weights):
    expected = torch.stack([write(sample, "reference") for sample in (weights, weights.flip(0))])
    assert_same_bits(torch.vmap(partial(write, backend="triton"))(torch.stack((weights, weights.flip(0)))), expected)


def test_functionalizing_a_write_is_refused(weights):
    assert_refused(transforms.functionalize, write, weights, "functionalize")
