"""Random batches, strides and scores, with bad page ids, slots and lengths among them, against the reference."""

import torch

from fp8_index import fp8_index, fp8_index_topk, quantize, reference, topk, write_cache
from kernel_shared.testing import assert_same_bits

FLOATS = torch.float16, torch.bfloat16, torch.float32
EXTREMES = -1, -(2**31), 2**31 - 1
# The last is too wide, with too large a k, for the kernel that holds its scores in registers.
WIDTHS_AND_KS = [
    ((1, 1024), (1, 70)),
    ((1025, 9000), (1, 3000)),
    ((30000, 40000), (1, 2048)),
    ((33000, 34000), (8193, 9000)),
]


def test_scores(draws, device, make_batch, assert_matches_reference):
    heads, size = draws.form(1, 16, 24, 64, 64, 128), draws.form(32, 64, 128, 128, 256)
    page_size, most_queries = draws.form(16, 64, 64, 256), draws.form(1, 2, 8, 130 if device.type == "cuda" else 33)
    requests, most_keys = (draws.integer(1, 40), 3000) if device.type == "cuda" else (draws.integer(1, 3), 200)
    q_lens = [most_queries, *(draws.integer(0, most_queries) for _ in range(requests - 1))]
    batch = make_batch(q_lens, [draws.integer(0, most_keys) for _ in q_lens], heads, size, page_size)
    index_dtype = draws.form(torch.int32, torch.int64)
    for name in ("block_offset", "k_seqlens", "cu_seqlen_q"):
        values = batch[name] = batch[name].to(index_dtype)
        bad = draws.choice(*EXTREMES, len(batch["k_cache"]) if name == "block_offset" else 0)
        values[torch.rand(values.shape, device=device) < draws.choice(0, 0, 0.2)] = bad
    batch = dict(zip(batch, draws.relaid(*batch.values()), strict=True))
    options = {"max_q_seqlen": most_queries, "causal": draws.choice(False, True)}
    options["max_k_seqlen"] = draws.choice(None, draws.integer(1, most_keys))
    assert_matches_reference(batch, **options, trim_causal_tail=draws.choice(False, True))

    k = draws.integer(1, 100)
    expected = reference.topk(fp8_index(**batch, **options, backend="triton"), k)
    assert_same_bits(fp8_index_topk(**batch, k=k, **options, workspace_bytes=1 << 20, backend="triton"), expected)


def test_topk(draws, device):
    width, k = (draws.integer(*bounds) for bounds in WIDTHS_AND_KS[draws.form_number % len(WIDTHS_AND_KS)])
    rows = draws.integer(1, 200 if device.type == "cuda" else 2)
    scores = torch.randn(rows, width, device=device)
    scores = draws.choice(scores, scores.round(), 1 + scores * 1e-6, -scores.exp())
    for special in (torch.inf, -torch.inf, torch.nan):
        scores[torch.rand_like(scores) < draws.choice(0, 0, 0.01, 0.6)] = special
    lengths = [draws.choice(*EXTREMES, *[draws.integer(0, width)] * 9) for _ in range(rows)]
    scores, lengths = draws.relaid(scores.to(draws.form(*FLOATS)), torch.tensor(lengths, device=device))
    lengths = draws.form(None, lengths)
    assert_same_bits(topk(scores, k, lengths, backend="triton"), reference.topk(scores, k, lengths))


def test_quantisers(draws, device):
    size, page_size, ue8m0 = draws.form(32, 64, 128, 256), draws.form(16, 64), draws.choice(False, True)
    tokens, pages = draws.integer(1, 200), draws.integer(1, 20)
    x = torch.randn(2, tokens, 3, size, device=device) * torch.randn(2, tokens, 3, 1, device=device).mul(2).exp()
    (x,) = draws.relaid(x.to(draws.form(*FLOATS)))
    values, scales = quantize(x, ue8m0=ue8m0, backend="triton")
    expected_values, expected_scales = reference.quantize(x, ue8m0=ue8m0)
    assert_same_bits((values.float(), scales), (expected_values.float(), expected_scales))

    slots = torch.randperm(pages * page_size + tokens, device=device)[:tokens] - tokens // 2
    slots[0] = draws.choice(*EXTREMES, slots[0])
    caches = torch.zeros(pages, page_size, size, device=device).to(values.dtype), x.new_zeros(pages, page_size).float()
    *written, slots = draws.relaid(*caches, slots)
    write_cache(x[0, :, 0], *written, slots, ue8m0=ue8m0, backend="triton")
    reference.write_cache(x[0, :, 0], *caches, slots, ue8m0=ue8m0)
    assert_same_bits([cache.float() for cache in written], [cache.float() for cache in caches])
