"""Random batches, strides and scores, with bad page ids, slots and lengths among them, against the reference."""

from functools import partial

import torch

from fp8_index import (
    fp8_index,
    fp8_index_topk,
    prepare_keys,
    prepare_queries,
    prepare_schedule,
    quantize,
    reference,
    topk,
    write_cache,
    write_latent_cache,
)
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


def draw_slots(draws, device, tokens, pool):
    slots = torch.randperm(pool + tokens, device=device)[:tokens] - tokens // 2
    slots[0] = draws.choice(*EXTREMES, slots[0])
    return slots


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
    scores = fp8_index(**batch, **options, backend="triton")
    schedule = prepare_schedule(batch["cu_seqlen_q"], batch["k_seqlens"], heads, most_queries, backend="triton")
    schedule[torch.rand(schedule.shape, device=device) < draws.choice(0, 0.2)] = draws.choice(*EXTREMES, 1)
    assert_same_bits(fp8_index(**batch, **options, schedule=schedule, backend="triton"), scores)
    expected = reference.topk(scores, k)
    assert_same_bits(fp8_index_topk(**batch, k=k, **options, workspace_bytes=1 << 20, backend="triton"), expected)
    # Rows that are not scored do not depend on the scores' rounding, and reach bad pages.
    slots = partial(fp8_index_topk, **batch, k=most_keys + page_size, **options, skip_short_rows=True, as_slots=True)
    assert_same_bits(slots(backend="triton"), slots(backend="reference"))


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

    slots = draw_slots(draws, device, tokens, pages * page_size)
    caches = torch.zeros(pages, page_size, size, device=device).to(values.dtype), x.new_zeros(pages, page_size).float()
    *written, slots = draws.relaid(*caches, slots)
    write_cache(x[0, :, 0], *written, slots, ue8m0=ue8m0, backend="triton")
    reference.write_cache(x[0, :, 0], *caches, slots, ue8m0=ue8m0)
    assert_same_bits([cache.float() for cache in written], [cache.float() for cache in caches])


def test_preparation(draws, device, transformed, assert_quantizes):
    heads, size, dtype = draws.form(1, 3, 32, 64), draws.form(32, 96, 128, 128), draws.form(*FLOATS)
    pairs, tokens = draws.form(0, 6, 16, size // 4, size // 2), draws.integer(1, 300 if device.type == "cuda" else 9)
    transform = {"interleaved": draws.form(False, True), "hadamard": draws.form(False, True) and size != 96}
    ue8m0 = draws.choice(False, True)
    shapes = (tokens, heads, size), (size,), (size,), (tokens, pairs), (tokens, pairs)
    q, weight, bias, *angles = draws.relaid(*(torch.randn(shape, device=device).to(dtype) for shape in shapes))
    values, q_s = prepare_queries(
        q, q.new_full((tokens, heads), -2), *angles, **transform, ue8m0=ue8m0, backend="triton"
    )
    assert_quantizes(values, q_s / -2, transformed(q, *angles, **transform), ue8m0)

    slots = draw_slots(draws, device, tokens, 48)
    caches = torch.zeros(3, 16, size, device=device).to(values.dtype), torch.zeros(3, 16, device=device)
    keys, scales, slots = draws.relaid(*caches, slots)
    prepare_keys(q[:, 0], weight, bias, *angles, keys, scales, slots, **transform, ue8m0=ue8m0, backend="triton")
    normalized = torch.nn.functional.layer_norm(q[:, 0].double(), (size,), weight.double(), bias.double(), 1e-6)
    kept = (slots >= 0) & (slots < 48)
    written = (cache.float().flatten(0, 1)[slots[kept]] for cache in (keys, scales))
    assert_quantizes(*written, transformed(normalized, *angles, **transform)[kept], ue8m0)
    assert scales.count_nonzero() == kept.sum()


def test_latent_cache(draws, device):
    cache_dtype = (torch.uint8, *FLOATS)[draws.form_number % 4]
    sizes = draws.form((512, 64), (512, 0), (40, 6))
    sizes, width = ((512, 64), 656) if cache_dtype == torch.uint8 else (sizes, sum(sizes))
    pool, tokens = draws.form((48,), (3, 16), (2, 24, 1)), draws.integer(1, 300 if device.type == "cuda" else 12)
    parts = torch.randn(tokens, sum(sizes), device=device).to(draws.form(*FLOATS)).split(sizes, 1)
    expected = torch.randint(100, (*pool, width), device=device).to(cache_dtype)
    *parts, cache, slots = draws.relaid(*parts, expected, draw_slots(draws, device, tokens, 48))
    write_latent_cache(*parts, cache, slots, backend="triton")
    reference.write_latent_cache(*parts, expected, slots)
    assert_same_bits(cache, expected)
