"""The kernel is at home in the rest of PyTorch."""

import importlib
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8_index as package
from fp8_index import fp8_index
from fp8_index._common import launch_cache
from fp8_index._score import ops
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits


def test_compile_with_dynamic_shapes(make_batch, assert_matches_reference, backend):
    compiled = testing.compiled(fp8_index)
    for q_lens, k_lens, stance in (
        ((3, 2, 6), (70, 33, 9), "default"),
        ((4, 3, 1, 5), (5, 99, 0, 8), "fail_on_recompile"),
    ):
        batch = make_batch(q_lens, k_lens)
        options = {"causal": True, "max_q_seqlen": max(q_lens), "max_k_seqlen": max(k_lens)}
        with torch.compiler.set_stance(stance):
            result = compiled(**batch, **options, return_row_k_seqlens=True, backend=backend)
        assert_matches_reference(batch, result, **options)


def test_compile_with_compressed_keys_and_the_default_width(make_batch, assert_matches_reference):
    batch = make_batch()
    options = {"causal": True, "raw_k_seqlens": batch["k_seqlens"] * 4, "compress_ratio": 4, "trim_causal_tail": True}
    result = testing.compiled(fp8_index)(**batch, **options, return_row_k_seqlens=True)
    assert_matches_reference(batch, result, **options)


def test_opcheck(make_batch):
    # The schema test compares tensors, which PyTorch cannot do in FP8.
    tests = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    arguments = (*make_batch().values(), None, 80, True, None, 1, False)
    assert set(torch.library.opcheck(ops.SCORE.op, arguments, test_utils=tests).values()) == {"SUCCESS"}


def test_meta_tensors(make_batch):
    scores = fp8_index(**{name: x.to("meta") for name, x in make_batch().items()}, causal=True)
    assert (scores.shape, scores.dtype) == ((10, 80), torch.float32)


def test_autocast_and_checkpointing(device, make_batch, assert_matches_reference, backend):
    batch = make_batch()
    with torch.autocast(device.type, torch.bfloat16):
        result = checkpoint(fp8_index, *batch.values(), return_row_k_seqlens=True, backend=backend, use_reentrant=False)
    assert_matches_reference(batch, result)


def test_a_vendored_copy_runs_its_own_code(make_batch, assert_matches_reference, tmp_path, monkeypatch):
    copy = testing.vendored(package, tmp_path)
    batch = make_batch()
    expected, _ = assert_matches_reference(batch)
    both = testing.compiled(lambda *args: (copy.fp8_index(*args), fp8_index(*args)))
    assert_same_bits(both(*batch.values()), (expected, expected))
    launch = importlib.import_module(f"{copy.__name__}._score.launch")
    monkeypatch.setattr(launch, "fill_tails", lambda recorder, scores, _: recorder.run(torch.Tensor.zero_, scores))
    testing.forget_prepared_calls()
    assert_same_bits(both(*batch.values()), (torch.zeros_like(expected), expected))


@pytest.mark.gpu
def test_a_graph_captured_without_work_sees_new_lengths(make_batch, assert_matches_reference):
    batch = make_batch()
    batch["k_seqlens"].zero_()
    graph, result = testing.captured(partial(fp8_index, **batch, causal=True, return_row_k_seqlens=True))
    graph.replay()
    assert result[0].isneginf().all()
    for name, tensor in make_batch((0, 8, 1), (12, 79, 40)).items():
        batch[name][: len(tensor)].copy_(tensor)
    graph.replay()
    assert_matches_reference(batch, result, causal=True)


@pytest.mark.gpu
def test_side_stream(make_batch, assert_matches_reference):
    batch = make_batch()
    result = testing.on_side_stream(partial(fp8_index, return_row_k_seqlens=True), *batch.values())
    assert_matches_reference(batch, result)


@pytest.mark.gpu
def test_new_lengths_compile_only_a_few_tile_widths(make_batch, tmp_path):
    fresh = testing.vendored(package, tmp_path)
    with testing.recorded_compiles() as compiles:
        for tokens in range(1, 301):
            requests = 1 + tokens % 17
            batch = make_batch([tokens] * requests, [tokens] * requests, 64, 128, 64)
            fresh.fp8_index(**batch, max_k_seqlen=tokens, causal=tokens % 2 == 0)
    assert 1 <= sum(name.startswith("score_kernel") for name in compiles) <= 4
    assert compiles.count("fill_tails_kernel") == 1


@pytest.mark.parametrize("trim", [False, True])
def test_repeated_calls_see_new_tensors(make_batch, assert_matches_reference, trim):
    for k_lens in ((70, 33, 9), (20, 79, 6), (65, 1, 40)):
        batch = make_batch(k_lens=k_lens)
        assert_matches_reference(batch, causal=True, trim_causal_tail=trim)
        raw = {"raw_k_seqlens": batch["k_seqlens"] * 2, "compress_ratio": 2}
        assert_matches_reference(batch, causal=True, trim_causal_tail=trim, **raw)
    assert len(launch_cache.CALLS) == 2


def test_repeated_calls_see_each_option_change(make_batch, assert_matches_reference):
    batch = make_batch()
    compressed = {"causal": True, "raw_k_seqlens": batch["k_seqlens"] * 2}
    changes = [{"trim_causal_tail": True}, {}, {"causal": True}, {"max_k_seqlen": 48}]
    changes += [compressed | {"compress_ratio": ratio} for ratio in (2, 4)]
    for options in changes * 2:
        assert_matches_reference(batch, **options)
    assert len(launch_cache.CALLS) == len(changes)


def test_autograd_notices_writes(device, backend):
    chosen, scales = torch.zeros(1, 1, dtype=torch.int32, device=device), torch.ones(1, 16, device=device)
    weight = torch.ones(16, device=device, requires_grad=True)
    losses = weight.index_select(0, chosen[0]).sum(), (weight * scales).sum()
    package.topk(torch.randn(1, 16, device=device), 1, out=chosen, backend=backend)
    k_cache = torch.zeros(1, 16, 32, device=device).to(torch.float8_e4m3fn)
    package.write_cache(torch.randn(1, 32, device=device), k_cache, scales, chosen[0].clone(), backend=backend)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
