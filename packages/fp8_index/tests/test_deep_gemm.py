"""The DeepGEMM-style functions follow the formula, and agree with DeepGEMM itself where it is installed."""

from functools import partial

import pytest
import torch

from fp8_index import split_packed_cache
from fp8_index._score import ops, tuning
from fp8_index.integrations import deep_gemm as stand_in
from fp8_index.integrations.deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits, get_paged_mqa_logits_metadata
from kernel_shared import assert_close, device_info, testing
from kernel_shared.testing import assert_same_bits, scrambled

FP8 = torch.float8_e4m3fn
DEEPSEEK = {"heads": 64, "size": 128, "page_size": 64}


@pytest.fixture
def assert_scores_close(device):
    return partial(assert_close, rms=2.0**-9 if device.type == "cuda" else None)


@pytest.fixture
def deep_gemm(device):
    if not device_info(device).is_hopper:
        pytest.skip("needs Hopper")
    return pytest.importorskip("deep_gemm")


def within(scores, starts, ends):
    column = torch.arange(scores.shape[1], device=scores.device)
    return scores.where((column >= starts[:, None]) & (column < ends[:, None]), -torch.inf)


def formula(q, kv, weights, starts, ends):
    logits = (q.double() @ kv[0].double().T).relu()
    return within((weights.double()[..., None] * logits).sum(1) * kv[1].double(), starts, ends)


def from_first_keys(scores, starts, width):
    """Each row moved to the left by its start, and cut or padded to `width`."""
    padding = scores.new_full((width,), -torch.inf)
    return torch.stack(
        [torch.cat([row[max(start, 0) :], padding])[:width] for row, start in zip(scores, starts.tolist(), strict=True)]
    )


def flat_arguments(device, starts, ends, keys, heads=16, size=32):
    with device:
        kv = torch.randn(keys, size).to(FP8), torch.randn(keys)
        q, weights = torch.randn(len(starts), heads, size).to(FP8), torch.randn(len(starts), heads)
        return q, kv, weights, torch.tensor(starts, dtype=torch.int64), torch.tensor(ends, dtype=torch.int64)


def paged_arguments(batch, context_lens):
    requests, (pages, page_size, size) = len(batch["k_seqlens"]), batch["k_cache"].shape
    cache = torch.cat([batch[name].view(torch.uint8).flatten(1) for name in ("k_cache", "k_s_cache")], 1)
    q, cache = batch["q"].unflatten(0, (requests, -1)), cache.view(pages, page_size, 1, size + 4)
    return q, cache, batch["q_s"], context_lens, batch["block_offset"].int()


def paged_formula(batch, ends):
    results = []
    for request, pages in enumerate(batch["block_offset"]):
        rows = slice(request * ends.shape[1], (request + 1) * ends.shape[1])
        kv = [batch[name].double()[pages].flatten(0, 1) for name in ("k_cache", "k_s_cache")]
        results.append(formula(batch["q"][rows], kv, batch["q_s"][rows], ends[request] * 0, ends[request]))
    return torch.cat(results)


@pytest.mark.parametrize("clean", [False, True])
def test_flat_keys_with_any_ranges(device, backend, assert_scores_close, clean):
    starts, ends = [0, 0, 70, 70, 140, 9, -5, 100, 2**40], [1, 70, 71, 139, 150, 9, 2**40, 50, 2**41]
    arguments = flat_arguments(device, starts, ends, 150)
    scores = fp8_mqa_logits(*arguments, clean, backend=backend)
    assert_scores_close(scores if clean else within(scores, *arguments[3:]), formula(*arguments))


@pytest.mark.parametrize("kernel", ["reference", "score_kernel", "score_kernel_sm90"])
@pytest.mark.parametrize("width", [8, 69, 200])
def test_columns_that_start_at_each_rows_first_key(device, assert_scores_close, monkeypatch, launched, kernel, width):
    if kernel == "score_kernel_sm90":
        if not testing.runs_hopper_kernels(device):
            pytest.skip("needs Hopper")
        monkeypatch.setattr(tuning, "select_tiles", lambda *_: tuning.HOPPER_DIRECT_PREFILL)
    starts, ends = [0, 0, 70, 71, 140, 9, -5, 100, 2**40], [1, 70, 150, 139, 150, 9, 2**40, 50, 2**41]
    arguments = flat_arguments(device, starts, ends, 150, size=64)
    scores = fp8_mqa_logits(*arguments, max_seqlen_k=width, backend="reference" if kernel == "reference" else "triton")
    assert_scores_close(scores, from_first_keys(formula(*arguments), arguments[3], width))
    assert launched[:1] == [kernel] * (kernel != "reference")


# How vLLM 0.36, SGLang 1.0.1 and lmdeploy 0.18 call DeepGEMM. The engines' own top-k reads only a row's visible keys.
FLAT_CALLS = {
    "vllm": lambda q, *others: stand_in.fp8_fp4_mqa_logits((q, None), *others, 61, logits_dtype=torch.float32),
    "sglang": lambda *operands: stand_in.fp8_mqa_logits(*operands, clean_logits=False),
    "sglang, relative": lambda *operands: stand_in.fp8_mqa_logits(*operands, clean_logits=False, max_seqlen_k=61),
    "sglang, by position": lambda q, *others: stand_in.fp8_fp4_mqa_logits(
        (q, None), *others, False, 61, logits_dtype=torch.float32
    ),
    "lmdeploy": lambda q, kv, weights, starts, ends: stand_in.fp8_fp4_mqa_logits(
        q=(q, None),
        kv=kv,
        weights=weights,
        cu_seq_len_k_start=starts,
        cu_seq_len_k_end=ends,
        clean_logits=False,
        max_seqlen_k=61,
        logits_dtype=torch.float32,
    ),
}
PAGED_CALLS = {
    "vllm": lambda q, *others: stand_in.fp8_fp4_paged_mqa_logits((q, None), *others, 77, logits_dtype=torch.float32),
    "sglang": lambda *operands: stand_in.fp8_paged_mqa_logits(*operands, 77, clean_logits=False),
    "lmdeploy, by position": lambda *operands: stand_in.fp8_paged_mqa_logits(*operands, 77, False),
    "lmdeploy": lambda q, cache, weights, lengths, table, schedule: stand_in.fp8_fp4_paged_mqa_logits(
        q=(q, None),
        kv_cache=cache,
        weights=weights,
        context_lens=lengths,
        block_table=table,
        schedule_meta=schedule,
        max_context_len=77,
        clean_logits=False,
        logits_dtype=torch.float32,
    ),
}


@pytest.mark.parametrize("engine", FLAT_CALLS)
def test_an_engines_prefill(device, assert_scores_close, engine):
    *operands, starts, ends = flat_arguments(device, [0, 0, 40, 40], [39, 40, 100, 101], 101)
    scores, expected = FLAT_CALLS[engine](*operands, starts.int(), ends.int()), formula(*operands, starts, ends)
    if engine != "sglang":
        expected, starts, ends = from_first_keys(expected, starts, 61), starts * 0, ends - starts
    assert_scores_close(within(scores, starts, ends), expected)
    assert (scores.stride(0) % 4, scores.stride(1)) == (0, 1)


@pytest.mark.parametrize("engine", PAGED_CALLS)
def test_an_engines_decoding(device, make_batch, assert_scores_close, engine):
    batch = make_batch([2] * 3, (77, 2, 33))
    ends = batch["k_seqlens"][:, None] - torch.tensor([1, 0], dtype=torch.int32, device=device)
    schedule = torch.empty(device_info(device).multiprocessors + 1, 2, dtype=torch.int32, device=device)
    schedule.copy_(stand_in.get_paged_mqa_logits_metadata(ends, 16, stand_in.get_num_sms()))
    *operands, table = paged_arguments(batch, ends)
    scores = PAGED_CALLS[engine](*operands, table.repeat_interleave(2, 0)[::2], schedule)
    assert_scores_close(within(scores, ends.flatten() * 0, ends.flatten()), paged_formula(batch, ends)[:, :77])
    assert scores.stride() == (80, 1)


def test_a_shim_takes_vllms_limit_on_multiprocessors(device):
    shim = {}
    exec("from fp8_index.integrations.deep_gemm import *", shim)
    shim["set_num_sms"](112)
    assert shim["get_num_sms"]() == device_info(device).multiprocessors
    with pytest.raises(ValueError, match="num_sms"):
        shim["set_num_sms"](0)


def test_the_reference_pads_its_rows_too(device):
    assert fp8_mqa_logits(*flat_arguments(device, [0, 0], [5, 5], 101), backend="reference").stride() == (104, 1)


def test_the_operator_gives_older_graphs_contiguous_scores(device, assert_scores_close):
    q, kv, weights, *ranges = flat_arguments(device, [0, 3], [5, 101], 101)
    scores = ops.SCORE_FLAT.op(q, weights, *kv, *ranges, True)
    assert scores.is_contiguous()
    assert_scores_close(scores, formula(q, kv, weights, *ranges))


def test_what_only_deep_gemm_can_do_is_refused_by_name(device, make_batch):
    q, *flat = flat_arguments(device, [0, 0], [5, 5], 9)
    batch = make_batch((1, 1), (9, 9))
    paged_q, *paged = *paged_arguments(batch, batch["k_seqlens"]), None, 16
    fp4 = (q.view(torch.int8)[..., ::2], flat[1].int())
    with pytest.raises(NotImplementedError, match="FP4"):
        stand_in.fp8_fp4_mqa_logits(fp4, *flat)
    with pytest.raises(NotImplementedError, match="FP4"):
        stand_in.fp8_fp4_paged_mqa_logits(fp4, *paged)
    with pytest.raises(NotImplementedError, match=r"logits_dtype must be torch\.float32"):
        stand_in.fp8_fp4_mqa_logits((q, None), *flat, logits_dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="indices must be None"):
        stand_in.fp8_fp4_paged_mqa_logits((paged_q, None), *paged, indices=batch["k_seqlens"])
    with pytest.raises(NotImplementedError, match="indices must be None"):
        get_paged_mqa_logits_metadata(batch["k_seqlens"], 16, 1, indices=batch["k_seqlens"])
    with pytest.raises(TypeError, match="q must be a pair"):
        stand_in.fp8_fp4_mqa_logits(q, *flat)
    with pytest.raises(TypeError, match="max_seqlen_k must be given once"):
        stand_in.fp8_fp4_mqa_logits((q, None), *flat, 5, max_seqlen_k=5)
    with pytest.raises(ValueError, match="max_seqlen_k must be at least 0"):
        fp8_mqa_logits(q, *flat, max_seqlen_k=-1)


def test_flat_keys_outside_every_range_are_not_scored(device):
    q, kv, *others = flat_arguments(device, [256, 260], [300, 290], 500)
    scores = fp8_mqa_logits(q, kv, *others, clean_logits=False, backend="triton")
    # Fresh memory holds NaN in these tests.
    assert scores.isfinite().any(0).nonzero().flatten().tolist() == list(range(256, 300))


def test_flat_keys_with_any_strides(device, assert_scores_close):
    q, kv, *others = flat_arguments(device, [0, 3, 40], [33, 70, 70], 70)
    scores = fp8_mqa_logits(scrambled(q), [scrambled(x) for x in kv], *map(scrambled, others), backend="triton")
    assert_scores_close(scores, formula(q, kv, *others))


@pytest.mark.parametrize(("rows", "keys"), [(0, 9), (2, 0)])
def test_no_work(device, backend, rows, keys):
    assert fp8_mqa_logits(*flat_arguments(device, [0] * rows, [5] * rows, keys), backend=backend).shape == (rows, keys)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("per_query", [False, True])
def test_paged(device, make_batch, backend, assert_scores_close, queries, per_query):
    batch = make_batch([queries] * 3, (70, 2, 33))
    ends = batch["k_seqlens"][:, None] - torch.arange(queries - 1, -1, -1, device=device) * (5 if per_query else 1)
    context_lens = ends if per_query else batch["k_seqlens"]
    schedule = get_paged_mqa_logits_metadata(context_lens, 16, 132)
    assert (schedule.shape, schedule.dtype) == ((133, 2), torch.int32)
    scores = fp8_paged_mqa_logits(*paged_arguments(batch, context_lens), schedule, 80, True, backend=backend)
    assert_scores_close(scores, paged_formula(batch, ends))


def test_paged_with_axes_that_cannot_merge(device, make_batch, assert_scores_close):
    batch = make_batch([2] * 3, (70, 9, 33))
    ends = batch["k_seqlens"][:, None] - torch.tensor([5, 0], device=device)
    q, cache, *others = paged_arguments(batch, ends)
    scores = fp8_paged_mqa_logits(scrambled(q), cache, *map(scrambled, others), None, 80, True, backend="triton")
    assert_scores_close(scores, paged_formula(batch, ends))


def test_paged_without_queries(make_batch, backend):
    batch = make_batch((1, 1), (70, 9))
    q, cache, weights, lengths, table = paged_arguments(batch, batch["k_seqlens"][:, None])
    scores = fp8_paged_mqa_logits(q[:, :0], cache, weights[:0], lengths[:, :0], table, None, 80, backend=backend)
    assert scores.shape == (0, 80)


@pytest.mark.parametrize("per_query", [False, True])
def test_the_operator_takes_the_views_that_older_graphs_pass(device, make_batch, assert_scores_close, per_query):
    batch = make_batch([2] * 3, (70, 9, 33))
    ends = batch["k_seqlens"][:, None] - torch.tensor([5 if per_query else 1, 0], device=device)
    _, cache, weights, _, table = paged_arguments(batch, ends)
    tensors = (batch["q"], weights, *split_packed_cache(cache), ends[:, -1], table)
    scores = ops.SCORE_UNIFORM.op(*tensors, ends.flatten() if per_query else None, 80, True)
    assert_scores_close(scores, paged_formula(batch, ends))


def test_bad_arguments(device, make_batch):
    q, kv, weights, starts, ends = flat_arguments(device, [0, 0], [5, 5], 9)
    with pytest.raises(TypeError, match=r"kv must be a pair .* got Tensor"):
        fp8_mqa_logits(q, kv[0], weights, starts, ends)
    with pytest.raises(ValueError, match=r"ends must have shape .*\[2\], got \[1\]"):
        fp8_mqa_logits(q, kv, weights, starts, ends[:1])
    batch = make_batch((2, 2), (9, 9))
    q, cache, weights, context_lens, table = paged_arguments(batch, batch["k_seqlens"])
    with pytest.raises(ValueError, match=r"context_lens must have shape .*\[2, 2\], got \[2, 1\]"):
        fp8_paged_mqa_logits(q, cache, weights, context_lens[:, None], table, None, 16)
    with pytest.raises(ValueError, match=r"cache must have shape .*36\], got \[2, 16, 1, 32\]"):
        fp8_paged_mqa_logits(q, cache[..., :32], weights, context_lens, table, None, 16)


def test_compile(device, make_batch):
    def both(flat, paged):
        return fp8_mqa_logits(*flat), fp8_mqa_logits(*flat, True, 33), fp8_paged_mqa_logits(*paged, None, 80, True)

    batch = make_batch([3] * 3, (70, 2, 33))
    arguments = flat_arguments(device, [0, 3, 40], [33, 70, 70], 70), paged_arguments(batch, batch["k_seqlens"])
    assert_same_bits(testing.compiled(both)(*arguments), both(*arguments))


@pytest.mark.gpu
def test_flat_against_deep_gemm(device, deep_gemm, assert_scores_close):
    starts, ends = [0] * 300 + [1001] * 212, [*range(702, 1002), *range(2789, 3001)]
    q, kv, weights, starts, ends = flat_arguments(device, starts, ends, 3000, 64, 128)
    arguments = (q, kv, weights, starts.int(), ends.int())
    theirs = within(deep_gemm.fp8_mqa_logits(*arguments, clean_logits=False), starts, ends)
    assert_scores_close(fp8_mqa_logits(*arguments), theirs.double())


@pytest.mark.gpu
def test_paged_against_deep_gemm(device, make_batch, deep_gemm, assert_scores_close):
    batch = make_batch([2] * 4, (2048, 4000, 65, 2), **DEEPSEEK)
    ends = batch["k_seqlens"][:, None] - torch.tensor([1, 0], dtype=torch.int32, device=device)
    arguments, shape = paged_arguments(batch, ends), (ends, 64, deep_gemm.get_num_sms())
    schedule = deep_gemm.get_paged_mqa_logits_metadata(*shape)
    assert get_paged_mqa_logits_metadata(*shape).shape == schedule.shape
    theirs = deep_gemm.fp8_paged_mqa_logits(*arguments, schedule, 4032, clean_logits=False)
    ours = fp8_paged_mqa_logits(*arguments, schedule, 4032, clean_logits=True)
    assert_scores_close(ours, within(theirs, ends.flatten() * 0, ends.flatten()).double())
