"""Values on the GPU cannot be refused without a sync, so each bad one has a defined result."""

import pytest
import torch

from fp8_index import fp8_index


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("page_size", [16, 64])
def test_page_ids_outside_the_pool(make_batch, assert_matches_reference, page_size, trim):
    batch = make_batch((1,), (6 * page_size,), page_size=page_size)
    batch["block_offset"][0, 1:5] = torch.tensor([-1, len(batch["k_cache"]), 2**32, -(2**62)])
    scores, _ = assert_matches_reference(batch, trim_causal_tail=trim)
    assert scores.view(7, page_size).isneginf().all(1).tolist() == [False, True, True, True, True, False, True]


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_that_are_negative_or_beyond_the_table(device, make_batch, assert_matches_reference, causal):
    batch = make_batch((1, 1, 1, 1), (31, 31, 31, 31))
    batch["k_seqlens"] = torch.tensor([-5, 40, 2**40, -(2**63)], device=device)
    scores, counts = assert_matches_reference(batch, causal=causal, max_k_seqlen=70, trim_causal_tail=True)
    assert counts.tolist() == [0, 40, 2**31 - 1, 0]
    assert scores[:, 32:].isneginf().all()


def test_extreme_raw_lengths(device, make_batch, assert_matches_reference):
    raw = torch.tensor([-(2**31), 2**31 - 1, 0], dtype=torch.int32, device=device)
    _, counts = assert_matches_reference(make_batch(), causal=True, raw_k_seqlens=raw, compress_ratio=3)
    assert counts.tolist() == [0, 0, 0, 33, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("boundaries", "expected"),
    [
        ([2, 3, 4, 7], [0, 0, 70, 33, 9, 9, 9, 0, 0, 0]),
        ([-4, 3, 4, 2**40], [70, 70, 70, 33, 9, 9, 9, 9, 9, 9]),
        ([0, 6, 2, 8], [70, 70, 70, 70, 70, 70, 9, 9, 0, 0]),
        ([0, 2, 0, 0], [70, 70, 0, 0, 0, 0, 0, 0, 0, 0]),
        ([99, 3, 4, 10], [0] * 10),
    ],
)
def test_query_boundaries(device, make_batch, assert_matches_reference, boundaries, expected):
    batch = make_batch() | {"cu_seqlen_q": torch.tensor(boundaries, device=device)}
    assert assert_matches_reference(batch)[1].tolist() == expected
    assert_matches_reference(batch, causal=True)


def test_random_boundaries_over_many_requests(device, make_batch, assert_matches_reference):
    batch = make_batch([1] * 30 + [0] * 270, [request % 40 for request in range(300)])
    batch["cu_seqlen_q"] = torch.arange(301, device=device) // 10 + torch.randint(-9, 3, (301,), device=device)
    assert_matches_reference(batch, causal=True)


@pytest.mark.parametrize("missing", ["pool", "table", "requests"])
def test_nothing_to_read(make_batch, backend, missing):
    batch = make_batch()
    batch |= {
        "pool": {name: batch[name][:0] for name in ("k_cache", "k_s_cache")},
        "table": {"block_offset": batch["block_offset"][:, :0]},
        "requests": {name: batch[name][:-3] for name in ("cu_seqlen_q", "k_seqlens", "block_offset")},
    }[missing]
    assert fp8_index(**batch, max_k_seqlen=50, backend=backend).tolist() == [[-torch.inf] * 50] * 10
