"""The scores follow the formula, for every shape, layout and way of hiding keys."""

import pytest
import torch

from fp8_index import fp8_index, reference
from fp8_index._score import tuning
from kernel_shared import assert_close, device_info
from kernel_shared.testing import (
    assert_same_bits,
    forget_prepared_calls,
    pretend_device,
    runs_hopper_kernels,
    scrambled,
    spread_out,
)

FP8 = torch.float8_e4m3fn
DEEPSEEK = {"heads": 64, "size": 128, "page_size": 64}
TILE_ROWS = {name: row for name, row in vars(tuning).items() if isinstance(row, tuning.Tiles)}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(params=["e4m3", "bytes"])
def operands(request, device, monkeypatch):
    """Runs a test as the device would, and then as a GPU without FP8 would."""
    if request.param == "bytes":
        ampere = device_info(device)._replace(vendor="nvidia", capability=(8, 0))
        pretend_device(ampere, monkeypatch)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows_at_once", [1, 100])
def test_the_reference_is_the_formula(make_batch, monkeypatch, causal, rows_at_once):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", rows_at_once * 80 * 49)
    q_lens, k_lens = (3, 0, 1, 6), (70, 5, 33, 4)
    batch = {name: x.double() if x.is_floating_point() else x for name, x in make_batch(q_lens, k_lens).items()}
    expected = torch.full((10, 80), -torch.inf, dtype=torch.float64)
    queries = [(request, index) for request, q_len in enumerate(q_lens) for index in range(q_len)]
    for row, (request, index) in enumerate(queries):
        seen = max(k_lens[request] - q_lens[request] + index + 1, 0) if causal else k_lens[request]
        k, k_s = (batch[name][batch["block_offset"][request]].flatten(0, 1)[:seen] for name in ("k_cache", "k_s_cache"))
        expected[row, :seen] = (k_s * (batch["q_s"][row] @ (batch["q"][row] @ k.T).relu())).cpu()
    assert_close(reference.fp8_index(**batch, causal=causal), expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [
        ((1, 1, 1, 1), (128, 256, 64, 8)),
        ((4, 9, 4, 1), (64, 128, 4, 8)),
        on_gpu((1, 1, 1, 1), (2048, 4096, 1024, 128)),
        on_gpu((1024, 2048, 1024, 1), (2048, 4096, 1024, 128)),
    ],
)
@pytest.mark.quick
def test_decode_and_prefill(make_batch, assert_matches_reference, q_lens, k_lens, causal):
    assert_matches_reference(make_batch(q_lens, k_lens, **DEEPSEEK), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [
        ((1,), (131072,)),
        ((1,) * 16, (1024,) * 7 + (131072,) + (1000,) * 8),
        ((2,) * 64, tuple(range(1, 16384, 256))),
        (tuple(range(1, 9)) * 40, tuple(range(0, 3200, 10))),
        ((1,) * 30 + (301,) + (1,) * 30, tuple(range(5000, 8050, 50))),
        ((700, 1, 333), (9000, 70, 4000)),
    ],
    ids=["single", "ragged", "two queries", "speculative", "mixed", "prefill"],
)
@pytest.mark.reruns
def test_engine_batches(make_batch, assert_matches_reference, q_lens, k_lens):
    batch = make_batch(q_lens, k_lens, **DEEPSEEK)
    scores, _ = assert_matches_reference(batch, causal=True)
    for _ in range(20):  # A race would show as a difference.
        assert_same_bits(fp8_index(**batch, causal=True), scores)


@pytest.mark.parametrize(
    ("heads", "size", "page_size"), [(1, 32, 256), (5, 64, 128), (32, 128, 32), (48, 64, 16), (128, 256, 64)]
)
def test_sizes(make_batch, assert_matches_reference, heads, size, page_size):
    assert_matches_reference(make_batch((1, 3), (270, 40), heads, size, page_size), causal=True)


@pytest.mark.parametrize("name", TILE_ROWS)
def test_every_tile_row(device, make_batch, assert_matches_reference, monkeypatch, name):
    if name != "PORTABLE" and not runs_hopper_kernels(device):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: TILE_ROWS[name])
    assert_matches_reference(make_batch((1, 9, 2), (200, 130, 0), **DEEPSEEK), causal=True)


def test_a_selected_row_that_cannot_run_is_refused(make_batch, monkeypatch):
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: tuning.HOPPER_DIRECT_PREFILL)
    with pytest.raises(ValueError, match="the Hopper kernel cannot run"):
        fp8_index(**make_batch((1,), (20,), 16, 32), backend="triton")


@pytest.mark.parametrize("steps", [1, 5, 1000])
def test_scores_do_not_depend_on_how_work_is_shared(make_batch, assert_matches_reference, monkeypatch, steps):
    batch = make_batch((5, 0, 0, 7), (150, 9, 0, 40))
    expected, _ = assert_matches_reference(batch, causal=True)
    select = tuning.select_tiles
    shares = {"programs_per_multiprocessor": 1000, "fewest_steps": steps}
    monkeypatch.setattr(tuning, "select_tiles", lambda *args: select(*args)._replace(**shares))
    forget_prepared_calls()
    assert_same_bits(fp8_index(**batch, causal=True, backend="triton"), expected)


def test_more_requests_than_one_survey_reads(make_batch, assert_matches_reference):
    q_lens = [int(request % 29 == 0 or request in (63, 64, 255, 256)) for request in range(300)]
    assert_matches_reference(make_batch(q_lens, [request % 40 for request in range(300)]))


@pytest.mark.parametrize("hint", [0, 1, 2, 6, 10**6])
def test_any_query_hint_gives_every_row(make_batch, assert_matches_reference, hint):
    assert_matches_reference(make_batch(), max_q_seqlen=hint, causal=True)


@pytest.mark.parametrize("width", [0, 1, 37, 5000])
def test_output_width(make_batch, assert_matches_reference, width):
    scores, counts = assert_matches_reference(make_batch(), max_k_seqlen=width, causal=True)
    assert scores.shape == (10, width)
    assert counts.tolist() == [68, 69, 70, 33, 4, 5, 6, 7, 8, 9]


def test_compressed_keys(device, make_batch, assert_matches_reference):
    raw = torch.tensor([281, 1000, 5], device=device, dtype=torch.int32)
    _, counts = assert_matches_reference(make_batch(), causal=True, raw_k_seqlens=raw, compress_ratio=4)
    assert counts.tolist() == [69, 70, 70, 33, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("causal", [False, True])
def test_a_trimmed_tail_is_not_written(device, make_batch, assert_matches_reference, causal):
    batch = make_batch()
    batch["k_s_cache"] = batch["k_s_cache"].nan_to_num()
    batch["k_cache"] = batch["k_cache"].float().nan_to_num().to(FP8)
    options = {"causal": causal, "trim_causal_tail": True}
    scores, counts = fp8_index(**batch, **options, return_row_k_seqlens=True, backend="triton")
    assert_matches_reference(batch, (scores, counts), **options)
    # Fresh memory holds NaN in these tests.
    assert torch.equal(scores.isnan(), torch.arange(80, device=device) >= counts[:, None])


def test_a_tail_does_not_outrank_negative_scores(make_batch, backend):
    batch = make_batch((1,), (65,), **DEEPSEEK)
    for name, value in {"q": 1, "k_cache": 1, "q_s": -1 / 8192, "k_s_cache": 1}.items():
        batch[name] = torch.full_like(batch[name], value, dtype=torch.float32).to(batch[name].dtype)
    assert fp8_index(**batch, max_k_seqlen=128, backend=backend).tolist() == [[-1] * 65 + [-torch.inf] * 63]


def test_random_scores_with_either_operand_type(make_batch, assert_matches_reference, operands):
    assert_matches_reference(make_batch((1, 1), (100, 37), **DEEPSEEK))


def test_every_e4m3_value(device, make_batch, operands):
    batch = make_batch((1,), (256,), **DEEPSEEK)
    codes = torch.arange(256, device=device).to(torch.uint8)
    k_bytes = torch.zeros(5, 64, 128, dtype=torch.uint8, device=device)
    k_bytes[batch["block_offset"][0, :4], :, 3] = codes.view(4, 64)
    # relu(k) - relu(-k) is k.
    q, q_s = torch.zeros(1, 64, 128, device=device), torch.zeros(1, 64, device=device)
    q[0, :2, 3] = q_s[0, :2] = torch.tensor([1.0, -1.0], device=device)
    batch |= {"q": q.to(FP8), "q_s": q_s, "k_cache": k_bytes.view(FP8), "k_s_cache": torch.ones(5, 64, device=device)}
    assert_same_bits(fp8_index(**batch, max_k_seqlen=256, backend="triton")[0], codes.view(FP8).float())


def test_nan_in_a_query_stays_in_its_row(make_batch, assert_matches_reference):
    batch = make_batch()
    batch["q"].view(torch.uint8)[5, 2, 7] = 0x7F
    scores, _ = assert_matches_reference(batch)
    assert scores.isnan().sum(1).tolist() == [0] * 5 + [9] + [0] * 4


def test_other_index_types(make_batch, assert_matches_reference):
    batch = make_batch()
    batch |= {name: batch[name].int() for name in ("cu_seqlen_q", "block_offset")}
    assert_matches_reference(batch | {"k_seqlens": batch["k_seqlens"].long()}, causal=True)


def test_any_strides(make_batch, assert_matches_reference):
    batch = make_batch()
    batch["raw_k_seqlens"] = batch["k_seqlens"] * 2 - 1
    assert_matches_reference({name: scrambled(x) for name, x in batch.items()}, causal=True, compress_ratio=2)


def test_views_of_a_packed_cache(make_batch, assert_matches_reference):
    batch = make_batch((1, 1), (100, 37), **DEEPSEEK)
    packed = torch.cat([batch[name].view(torch.uint8).flatten(1) for name in ("k_cache", "k_s_cache")], 1)
    batch["k_cache"] = packed[:, : 64 * 128].view(FP8).unflatten(1, (64, 128))
    batch["k_s_cache"] = packed[:, 64 * 128 :].view(torch.float32)
    assert_matches_reference(batch)


def test_inputs_are_not_written(make_batch):
    batch = make_batch()
    before = [x.view(torch.uint8).clone() for x in batch.values()]
    fp8_index(**batch, causal=True, backend="triton")
    assert_same_bits([x.view(torch.uint8) for x in batch.values()], before)


@pytest.mark.parametrize(
    ("name", "axis", "stride"), [("q", 0, 2**30), ("q", 1, 2**28), ("k_cache", 0, 2**30), ("k_cache", 1, 2**31 // 14)]
)
def test_offsets_beyond_int32(make_batch, assert_matches_reference, name, axis, stride):
    batch = make_batch((3,), (40,), heads=9 if axis == 1 and name == "q" else 16)
    far = spread_out(batch[name].view(torch.uint8), axis, stride).view(FP8)
    assert_matches_reference(batch, fp8_index(**batch | {name: far}, return_row_k_seqlens=True, backend="triton"))


def test_page_offset_beyond_int32(device, make_batch, assert_matches_reference):
    batch = make_batch((3,), (15,))
    far = {"block_offset": torch.full((1, 1), 2049, dtype=torch.int32, device=device)}
    for name in ("k_cache", "k_s_cache"):
        page = batch[name].view(torch.uint8)
        far[name] = spread_out(page.expand(2050, *page.shape[1:]), 0, 2**20).view(batch[name].dtype)
    assert_matches_reference(batch, fp8_index(**batch | far, return_row_k_seqlens=True, backend="triton"))


@pytest.mark.gpu
def test_more_than_2_31_scores(make_batch, assert_matches_reference):
    batch = make_batch((2049,), (2100,), **DEEPSEEK)
    scores, counts = fp8_index(**batch, max_k_seqlen=2**20, causal=True, return_row_k_seqlens=True)
    assert scores[-1, 2100:].isneginf().all()
    result = scores[:, :2112].clone(), counts
    del scores
    torch.cuda.empty_cache()
    assert_matches_reference(batch, result, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "heads"), [(2048, 32), (70_000, 16)])
def test_batch_times_heads_above_65535(make_batch, assert_matches_reference, requests, heads):
    assert_matches_reference(make_batch([1] * requests, [request % 30 for request in range(requests)], heads))


@pytest.mark.parametrize(("q_lens", "k_lens"), [((), ()), ((0, 0), (5, 9)), ((1, 2), (0, 0))])
def test_no_work(make_batch, backend, q_lens, k_lens):
    scores, counts = fp8_index(**make_batch(q_lens, k_lens), return_row_k_seqlens=True, backend=backend)
    assert scores.shape == (sum(q_lens), 16)
    assert scores.isneginf().all()
    assert counts.tolist() == [0] * sum(q_lens)
