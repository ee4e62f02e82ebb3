"""The Hopper kernel whose keys bypass shared memory, forced onto small batches."""

import pytest
import torch

from fp8_index import fp8_index
from fp8_index._score import tuning
from fp8_index.integrations.deep_gemm import fp8_mqa_logits
from kernel_shared import assert_close
from kernel_shared.fence_model import MissingFenceError
from kernel_shared.testing import (
    assert_same_bits,
    captured,
    on_side_stream,
    runs_hopper_kernels,
    scrambled,
    spread_out,
    watch_launches,
)


@pytest.fixture(autouse=True)
def chosen(device, monkeypatch):
    """Collects whether each launch of a scoring kernel was direct."""
    if not runs_hopper_kernels(device):
        pytest.skip("needs Hopper")
    answers = []

    def select(_device, _columns, can_be_direct):
        return tuning.HOPPER_DIRECT_PREFILL if can_be_direct else tuning.PORTABLE

    def note(kernel):
        if kernel.startswith("score_kernel"):
            answers.append(kernel == "score_kernel_sm90")

    monkeypatch.setattr(tuning, "select_tiles", select)
    watch_launches(note, monkeypatch)
    return answers


@pytest.mark.parametrize(
    ("queries", "heads", "size", "page_size"),
    [(1, 1, 64, 256), (2, 64, 128, 16), (9, 64, 128, 64), (11, 24, 64, 32), (19, 16, 128, 128), (3, 128, 128, 64)],
)
def test_sizes(make_batch, assert_matches_reference, chosen, queries, heads, size, page_size):
    batch = make_batch((queries, 0, 1), (270, 9, 40), heads, size, page_size)
    assert_matches_reference(batch, max_q_seqlen=queries, causal=True)
    assert chosen == [True]


@pytest.mark.parametrize("page_size", [16, 64])
def test_bad_page_ids_and_a_short_table(make_batch, assert_matches_reference, chosen, page_size):
    batch = make_batch((4,), (7 * page_size,), 64, 128, page_size)
    batch["block_offset"] = batch["block_offset"][:, :6]
    batch["block_offset"][0, 1:5] = torch.tensor([-1, len(batch["k_cache"]), 2**32, -(2**62)])
    scores, _ = assert_matches_reference(batch, max_k_seqlen=7 * page_size)
    assert scores[0].view(7, page_size).isneginf().all(1).tolist() == [False, True, True, True, True, False, True]
    assert chosen == [True]


def test_flat_keys(make_batch, device, chosen):
    batch = make_batch((5,), (256,), 64, 128, 256)
    page = batch["block_offset"][0, 0]
    keys = batch["k_cache"][page, :150], batch["k_s_cache"][page, :150]
    starts, ends = torch.tensor([[70, 70, 99, 130, 0], [150, 140, 100, 999, 3]], device=device)
    arguments = batch["q"], keys, batch["q_s"], starts, ends
    assert_close(fp8_mqa_logits(*arguments), fp8_mqa_logits(*arguments, backend="reference"), rms=2.0**-9)
    assert chosen == [True]


def test_caches_that_it_cannot_read_go_to_the_portable_kernel(make_batch, assert_matches_reference, chosen):
    batch = make_batch((4,), (70,), 16, 64, 64)
    assert_matches_reference(batch | {"k_cache": scrambled(batch["k_cache"])})
    no_pool = batch | {name: batch[name][:0] for name in ("k_cache", "k_s_cache")}
    assert fp8_index(**no_pool, backend="triton").isneginf().all()
    assert chosen == [False, False]


@pytest.mark.parametrize(("name", "axis"), [("q", 0), ("k_cache", 0), ("k_cache", 1)])
def test_reads_beyond_int32(make_batch, assert_matches_reference, chosen, name, axis):
    batch = make_batch((3,), (47,), 16, 64, 16)
    near = batch[name].view(torch.uint8)
    far = spread_out(near, axis, 2**30 if axis == 0 else 2**28).view(batch[name].dtype)
    assert_matches_reference(batch, fp8_index(**batch | {name: far}, return_row_k_seqlens=True, backend="triton"))
    assert chosen == [True]


@pytest.mark.gpu
def test_writes_beyond_int32(make_batch, assert_matches_reference, chosen):
    batch = make_batch((2050,), (2100,), 64, 128, 64)
    options = {"causal": True, "trim_causal_tail": True}
    scores, counts = fp8_index(**batch, **options, max_k_seqlen=2**20, return_row_k_seqlens=True)
    scores = scores[:, :2112].clone()
    torch.cuda.empty_cache()
    assert_matches_reference(batch, (scores, counts), **options)
    assert chosen == [True]


def test_the_model_of_gluon_notices_a_missing_fence(device, make_batch, monkeypatch):
    if device.type == "cuda":
        pytest.skip("the model runs only under the interpreter")
    monkeypatch.setattr("fp8_index._score.kernels.score_sm90.fence_async_shared", lambda: None)
    with pytest.raises(Exception, match=MissingFenceError.__name__):
        fp8_index(**make_batch((3,), (47,), 16, 64, 16), backend="triton")


@pytest.mark.gpu
def test_graph_replay_and_side_stream(make_batch, assert_matches_reference, chosen):
    batch, later = (make_batch(q_lens, (900, 300), 64, 128, 64) for q_lens in ((70, 9), (2, 77)))
    graph, replayed = captured(lambda: fp8_index(**batch, causal=True))
    for name, tensor in batch.items():
        tensor.copy_(later[name])
    graph.replay()
    expected, _ = assert_matches_reference(later, causal=True)
    assert_same_bits(replayed, expected)
    assert_same_bits(on_side_stream(lambda *tensors: fp8_index(*tensors, causal=True), *later.values()), expected)
    assert set(chosen) == {True}
