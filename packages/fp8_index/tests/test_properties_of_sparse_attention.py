"""Random sizes, strides and indices, bad ones among them, against the reference in float64."""

import torch

from fp8_index import attention_target, indexer_loss, reference, sparse_attention
from kernel_shared import assert_close
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.sparse import fp8_cache, selection
from kernel_shared.testing import output_and_grads

# Heads, q's size, the values' size, and whether the cache is FP8.
FORMS = [(64, 576, 512, False), (5, 40, 24, False), (24, 576, 512, True), (16, 576, 512, True), (128, 512, 512, False)]


def draw_selection(draws, device, size, dtype):
    most_queries, longest = (40, 700) if device.type == "cuda" else (3, 70)
    pool = torch.randn(draws.integer(1, longest), size, device=device).to(dtype)
    pool, indices = selection(pool, draws.integer(2, most_queries), draws.integer(2, longest))
    indices[-1, 0] = draws.choice(-(2**31), 2**31 - 1, len(pool))
    return pool, indices.to(draws.form(torch.int32, torch.int64))


def in_float64(*tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


def test_sparse_attention_and_its_target(draws, device):
    (heads, size, value_size, fp8), dtype = (
        FORMS[draws.form_number % len(FORMS)],
        draws.form(torch.bfloat16, torch.float16),
    )
    kv, indices = draw_selection(draws, device, size, dtype)
    q = torch.randn(len(indices), heads, size, device=device).to(dtype)
    q, relaid, indices = draws.relaid(q, kv, indices) if draws.form_number >= len(FORMS) else (q, kv, indices)
    kv, scale = fp8_cache(kv) if fp8 else relaid, size**-0.5
    options = {"value_size": value_size, "sinks": draws.form(None, torch.randn(heads, device=device))}
    grad = torch.randn_like(q[..., :value_size])

    def run(function, q, kv, **more):
        return output_and_grads(
            lambda q, kv=kv: function(q, kv, indices, scale, **options, **more), (q, kv)[: 2 - fp8], grad
        )

    actual, expected = (
        run(sparse_attention, q, kv, backend="triton"),
        run(reference.sparse_attention, *in_float64(q, kv)),
    )
    for name, got, wanted in zip(("out", "dq", "dkv"), actual, expected, strict=False):
        # Where a query sees one key, its gradient cancels to zero.
        assert_close(got, wanted, atol=torch.finfo(dtype).eps / 16, name=name)
    lse = sparse_attention(q, kv, indices, scale, **options, return_lse=True, backend="triton")[1]
    target = attention_target(q, kv, indices, lse, scale, backend="triton")
    assert_close(target, reference.attention_target(*in_float64(q, kv), indices, lse, scale), rms=RMS_FLOOR[dtype])


def test_indexer_loss(draws, device):
    heads, size, dtype = draws.form(3, 32, 64), draws.form(24, 64, 128), draws.form(torch.bfloat16, torch.float16)
    k, indices = draw_selection(draws, device, size, dtype)
    q, weights = (
        torch.randn(len(indices), heads, size, device=device).to(dtype),
        torch.randn(len(indices), heads, device=device),
    )
    *inputs, indices, target = draws.relaid(q, k, weights / 32, indices, torch.rand(indices.shape, device=device))
    grad = torch.randn(len(q), device=device)
    actual = output_and_grads(lambda *x: indexer_loss(*x, indices, target, backend="triton"), inputs, grad)
    expected = output_and_grads(lambda *x: reference.indexer_loss(*x, indices, target), in_float64(*inputs), grad)
    for name, got, wanted in zip(("loss", "dq", "dk", "dweights"), actual, expected, strict=True):
        assert_close(got, wanted, rms=RMS_FLOOR[dtype], atol=torch.finfo(dtype).eps / 16, name=name)
