"""The two backend classes, each checked against the other and against the reference."""

import pytest
import torch

from kernel_shared import assert_close
from padded_attn import AttentionMetadata, FlashAttentionImpl, SDPAImpl, reference

TEXT_AND_IMAGE = [(0, 48), (58, 74)]


def make(kind, **options):
    return kind(num_heads=8, head_size=64, softmax_scale=0.125, **options)


def padded_tokens(mask):
    return torch.randn(*mask.shape, 8, 64, device=mask.device, dtype=torch.bfloat16) * mask[..., None, None]


def test_padding_changes_nothing(make_mask):
    mask = make_mask(84, TEXT_AND_IMAGE)
    x = padded_tokens(mask)
    real = x[mask][None]
    padded = make(FlashAttentionImpl).forward(x, x, x, AttentionMetadata(attn_mask=mask))
    difference = (padded[mask] - make(FlashAttentionImpl).forward(real, real, real)[0]).abs()
    assert difference.max() < 0.1 and difference.mean() < 0.01


@pytest.mark.gpu
def test_the_kernel_agrees_with_sdpa_under_an_additive_mask(make_mask):
    """The limit is below one bf16 step of the largest outputs. On the CPU, PyTorch's own backends differ by that."""
    mask = make_mask(84, TEXT_AND_IMAGE, TEXT_AND_IMAGE)
    x = padded_tokens(mask)
    additive = torch.where(mask, 0, -torch.inf).to(x.dtype)[:, None, None]
    ours = make(FlashAttentionImpl).forward(query=x, key=x, value=x, attn_metadata=AttentionMetadata(mask))
    sdpa = make(SDPAImpl).forward(query=x, key=x, value=x, attn_metadata=AttentionMetadata(additive))
    difference = (ours - sdpa)[mask].abs()
    assert difference.max() < 0.01 and difference.mean() < 0.001


@pytest.mark.parametrize(("role", "queries", "hides"), [("self", 40, True), ("cross", 40, False), ("self", 30, False)])
def test_when_the_mask_hides_queries(make_inputs, make_mask, role, queries, hides):
    inputs, mask = make_inputs(keys=40, queries=queries), make_mask(40, [(0, 25)])
    out = make(FlashAttentionImpl, role=role).forward(*inputs, AttentionMetadata(mask))
    expected = reference.padded_attention(*(x.double() for x in inputs), mask, query_mask=mask if hides else None)
    assert_close(out, expected)


@pytest.mark.parametrize("kind", [FlashAttentionImpl, SDPAImpl])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("queries", [7, 40])
def test_causal_with_grouped_heads(make_inputs, make_mask, kind, masked, queries):
    inputs, mask = make_inputs(1, 40, (8, 2), queries=queries), make_mask(40, [(0, 9), (20, 40)]) if masked else None
    out = make(kind, causal=True, num_kv_heads=2, role="cross", unknown=1).forward(*inputs, AttentionMetadata(mask))
    assert_close(out, reference.padded_attention(*(x.double() for x in inputs), mask, causal=True))


@pytest.mark.parametrize("kind", [FlashAttentionImpl, SDPAImpl])
def test_refusals(device, make_inputs, kind):
    with pytest.raises(ValueError, match=r"query must have shape .*64\], got \[1, 5, 2, 32\]"):
        make(kind).forward(*make_inputs(keys=5, sizes=(32, 32)))
    with pytest.raises(TypeError, match="must be bool or integer"):
        make(kind).forward(*make_inputs(keys=5), AttentionMetadata(torch.zeros(1, 5, device=device)))
