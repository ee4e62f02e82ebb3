"""`fp8_index_topk` equals `topk` of `fp8_index`, in bounded memory."""

import math
from functools import partial

import pytest
import torch

from fp8_index import fp8_index, fp8_index_topk, reference
from fp8_index._topk import launch, launch_filter, tuning
from kernel_shared import testing
from kernel_shared.compile_only import GPUS
from kernel_shared.testing import assert_same_bits

DEEPSEEK = {"heads": 64, "size": 128, "page_size": 64}


def in_two_steps(batch, k, backend="triton", causal=True, **options):
    return reference.topk(fp8_index(**batch, causal=causal, backend=backend, **options), k)


@pytest.mark.parametrize(("causal", "rows_at_once"), [(True, 1), (True, 4), (False, 5), (True, 100)])
def test_any_workspace(make_batch, backend, causal, rows_at_once):
    batch = make_batch()
    result = fp8_index_topk(**batch, k=7, causal=causal, workspace_bytes=rows_at_once * 80 * 4, backend=backend)
    assert_same_bits(result, in_two_steps(batch, 7, backend, causal))


@pytest.mark.parametrize("boundaries", [[-4, 3, 4, 2**40], [1, 8, 2, 9]])
def test_windows_with_bad_boundaries_and_compressed_keys(device, make_batch, boundaries):
    batch = make_batch() | {"cu_seqlen_q": torch.tensor(boundaries, device=device)}
    options = {"raw_k_seqlens": batch["k_seqlens"] * 2, "compress_ratio": 2}
    result = fp8_index_topk(**batch, k=69, **options, workspace_bytes=3 * 80 * 4, backend="triton")
    assert_same_bits(result, in_two_steps(batch, 69, **options))


@pytest.mark.parametrize("width", [0, 5, 37])
def test_keys_beyond_the_width_are_not_chosen(make_batch, backend, width):
    batch = make_batch()
    result = fp8_index_topk(**batch, k=36, max_k_seqlen=width, backend=backend)
    assert_same_bits(result, in_two_steps(batch, 36, backend, max_k_seqlen=width))


@pytest.mark.parametrize("k", [40, pytest.param(300, marks=pytest.mark.gpu)], ids=["filtered", "streamed"])
def test_short_rows_are_scored_unless_skipped(make_batch, backend, monkeypatch, k):
    row = tuning.Filter(2, 512, filter_warps=1, samples=256, sample_run=2, capacity=512, warps=1)
    monkeypatch.setattr(tuning, "select_row", lambda *_: row if k == 40 else None)
    monkeypatch.setattr(tuning, "LARGE", tuning.TINY)
    batch = make_batch((1, 2, 3), (1100, 30, k + 1), page_size=256)
    select = partial(fp8_index_topk, **batch, k=k, backend=backend)
    expected = in_two_steps(batch, k, backend)
    assert_same_bits(select(skip_short_rows=True), expected)
    batch["block_offset"][1, 0] = -1
    assert (select()[1:3] == -1).all()
    assert_same_bits(select(skip_short_rows=True), expected)


def looked_up(keys, requests, table, page_size=16):
    pages = table.tolist()
    return [
        [-1 if key < 0 else pages[request][key // page_size] * page_size + key % page_size for key in row]
        for row, request in zip(keys.tolist(), requests, strict=True)
    ]


@pytest.mark.parametrize(
    ("boundaries", "requests"),
    [
        ([0, 3, 4, 10], [0] * 3 + [1] + [2] * 6),
        ([0, 0, 4, 2**40], [1] * 4 + [2] * 6),
        ([1, 8, 2, 9], [0] * 8 + [2] * 2),
    ],
)
def test_as_slots(device, make_batch, backend, boundaries, requests):
    batch = make_batch() | {"cu_seqlen_q": torch.tensor(boundaries, device=device)}
    slots = fp8_index_topk(**batch, k=20, workspace_bytes=6 * 80 * 4, as_slots=True, backend=backend)
    assert slots.dtype == torch.int32
    assert slots.tolist() == looked_up(in_two_steps(batch, 20, backend), requests, batch["block_offset"])


def test_as_slots_with_many_requests_and_many_keys(make_batch):
    batch = make_batch([1] + [0] * 598 + [1], [20] * 600)
    slots = fp8_index_topk(**batch, k=1030, as_slots=True, skip_short_rows=True, backend="triton")
    assert slots.tolist() == looked_up(torch.tensor([[*range(20)] + [-1] * 1010] * 2), [0, 599], batch["block_offset"])


def test_a_skipped_row_gets_no_slot_outside_the_pool(make_batch, backend):
    batch = make_batch((1,), (64,))
    first = batch["block_offset"][0, 0].item() * 16
    batch["block_offset"] = batch["block_offset"][:, :3]
    batch["block_offset"][0, 1:] = torch.tensor([2**32, -1])
    slots = fp8_index_topk(**batch, k=64, max_k_seqlen=64, skip_short_rows=True, as_slots=True, backend=backend)
    assert slots.tolist() == [[*range(first, first + 16)] + [-1] * 48]


def test_slots_that_int32_cannot_hold_are_refused(make_batch, backend):
    batch = make_batch()
    batch |= {name: batch[name][:1].expand(2**27 + 1, *batch[name].shape[1:]) for name in ("k_cache", "k_s_cache")}
    with pytest.raises(ValueError, match="k_cache must have at most 2147483648 slots for as_slots"):
        fp8_index_topk(**batch, k=4, as_slots=True, backend=backend)


@pytest.mark.parametrize("rows_at_once", [1, 4])
def test_windows_share_their_scratch_memory(make_batch, launched, rows_at_once):
    batch, k = make_batch((1, 3, 3), (1100, 30, 9), page_size=256), 8
    workspace_bytes = rows_at_once * 1280 * 4
    with testing.recorded_preparations() as prepared:
        result = fp8_index_topk(**batch, k=k, workspace_bytes=workspace_bytes, backend="triton")
    assert launched == ["score_kernel", "topk_kernel"] * math.ceil(7 / rows_at_once)
    scratch = prepared[0].buffers[len(batch) + 3 :]  # After `raw_k_seqlens`, `schedule` and the result.
    assert sum(x.nbytes for x in scratch) == workspace_bytes + 4 * rows_at_once  # The counts are no scores.
    assert_same_bits(result, in_two_steps(batch, k))


@pytest.mark.parametrize(("segments", "workspace_bytes", "windows"), [(1, 30_000, 2), (2, 30_000, 4), (2, 1280 * 4, 0)])
def test_windows_through_a_filter(make_batch, monkeypatch, launched, segments, workspace_bytes, windows):
    """Without room for its scratch memory, the rows are streamed."""
    row = tuning.Filter(segments, 512, filter_warps=1, samples=256, sample_run=4, capacity=512, warps=1)
    monkeypatch.setattr(tuning, "select_row", lambda *_: row)
    monkeypatch.setattr(launch_filter, "_count_searches", lambda _, __, rows: 1 if segments == 1 else rows)
    batch = make_batch((1, 3, 3), (1100, 30, 9), page_size=256)
    with testing.recorded_preparations() as prepared:
        result = fp8_index_topk(**batch, k=8, workspace_bytes=workspace_bytes, skip_short_rows=True, backend="triton")
    assert launched.count("select_kernel") == windows
    assert sum(x.nbytes for x in prepared[0].buffers[len(batch) + 3 :]) <= workspace_bytes + 4 * 7
    assert_same_bits(result, in_two_steps(batch, 8))


def test_a_small_workspace_takes_the_filter_with_the_least_scratch_memory():
    row, rows = launch._fit_workspace(GPUS["sm90"], 64, 131072, 2048, 3 << 19)
    assert (row.segments, rows) == (1, 2)


def test_skipped_rows_get_no_scores(make_batch, monkeypatch):
    score, written = launch.score, []

    def note(scores):
        written.extend(scores.isfinite().sum(1).tolist())  # Fresh memory holds NaN in these tests.

    def watched(recorder, *arguments):
        score(recorder, *arguments)
        recorder.run(note, arguments[5])

    monkeypatch.setattr(launch, "score", watched)
    fp8_index_topk(**make_batch(), k=33, skip_short_rows=True, backend="triton")
    assert written == [68, 69, 70] + [0] * 7


@pytest.mark.parametrize(("q_lens", "k_lens", "k"), [((), (), 4), ((1, 2), (0, 0), 4), ((1, 2), (5, 9), 0)])
def test_no_work(make_batch, backend, q_lens, k_lens, k):
    select = partial(fp8_index_topk, **make_batch(q_lens, k_lens), k=k, backend=backend)
    assert select().tolist() == select(as_slots=True).tolist() == [[-1] * k] * sum(q_lens)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must be at least 0, got -1"),
        ({"workspace_bytes": 319}, ValueError, "workspace_bytes must be at least 320, .* got 319"),
        ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes must be an int, got float"),
        ({"skip_short_rows": 1}, TypeError, "skip_short_rows must be a bool, got int"),
        ({"as_slots": 1}, TypeError, "as_slots must be a bool, got int"),
        ({"compress_ratio": 2}, ValueError, "compress_ratio must be 1 without raw_k_seqlens"),
    ],
)
def test_bad_options(make_batch, backend, options, error, message):
    with pytest.raises(error, match=message):
        fp8_index_topk(**make_batch(), **{"k": 4} | options, backend=backend)


def test_compile_with_dynamic_shapes(make_batch):
    compiled = testing.compiled(fp8_index_topk)
    for q_lens, k_lens, stance in (
        ((3, 2, 6), (70, 33, 9), "default"),
        ((4, 3, 1, 5), (5, 99, 0, 8), "fail_on_recompile"),
    ):
        batch = make_batch(q_lens, k_lens)
        with torch.compiler.set_stance(stance):
            result = compiled(**batch, k=20)
        assert_same_bits(result, in_two_steps(batch, 20))


@pytest.mark.gpu
@pytest.mark.quick
def test_a_graph_captured_without_work_sees_new_lengths(make_batch):
    batch = make_batch((1, 1, 1), (70_000, 3000, 100), **DEEPSEEK)
    lengths = batch["k_seqlens"].clone()
    batch["k_seqlens"].zero_()
    graph, result = testing.captured(partial(fp8_index_topk, **batch, k=2048))
    graph.replay()
    assert (result == -1).all()
    batch["k_seqlens"].copy_(lengths)
    graph.replay()
    assert_same_bits(result, in_two_steps(batch, 2048))


@pytest.mark.gpu
@pytest.mark.parametrize("skip", [False, True])
def test_prefill_among_decodes(make_batch, skip):
    batch = make_batch((1, 3000, 1, 500), (9000, 3000, 100, 20_000), **DEEPSEEK)
    result = fp8_index_topk(**batch, k=2048, workspace_bytes=100 << 20, skip_short_rows=skip)
    assert_same_bits(result, in_two_steps(batch, 2048))


@pytest.mark.gpu
def test_8_gib_of_scores_fit_the_workspace(make_batch):
    batch, results = make_batch((8192,), (262144,), **DEEPSEEK), []
    peak = testing.peak_bytes(lambda: results.append(fp8_index_topk(**batch, k=2048)))
    assert peak <= (512 << 20) + results[0].nbytes
    for first in (0, 420, 8128):
        rows = slice(first, first + 64)
        part = {"q": batch["q"][rows], "q_s": batch["q_s"][rows], "cu_seqlen_q": batch["cu_seqlen_q"].clamp(max=64)}
        part["k_seqlens"] = batch["k_seqlens"] - (8192 - rows.stop)
        assert_same_bits(results[0][rows], in_two_steps(batch | part, 2048))
