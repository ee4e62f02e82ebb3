"""The FlashMLA-style functions take the engines' calls, and follow the formula in float64."""

import math

import pytest
import torch

from fp8_index import write_latent_cache
from fp8_index.integrations import flash_mla
from fp8_index.integrations.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from kernel_shared import assert_close

SCALE = 0.07


@pytest.fixture(autouse=True)
def _on_the_device(device):
    with device:
        yield


def operands(*queries):
    """q, 48 rows of `kv`, and indices of which some are outside it."""
    indices = torch.randint(48, (*queries, 12), dtype=torch.int32)
    indices[..., 2], indices[..., 5] = -1, 48
    return torch.randn(*queries, 3, 576).bfloat16(), torch.randn(48, 576).bfloat16(), indices


def quantized(kv):
    """The FP8 cache, and the values that it stands for."""
    cache = torch.zeros(48, 656, dtype=torch.uint8)
    write_latent_cache(kv[:, :512], kv[:, 512:], cache, torch.arange(48), backend="reference")
    scales = cache[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
    exact = torch.cat([cache[:, :512].view(torch.float8_e4m3fn).double() * scales, kv[:, 512:]], 1)
    return cache.view(3, 16, 1, 656), exact


def formula(q, kv, indices, lengths=None, sinks=None, scale=SCALE):
    outputs, sums = [], []
    for query, chosen, length in zip(q.double(), indices.tolist(), lengths or [None] * len(q), strict=True):
        keys = kv.double()[[index for index in chosen[:length] if 0 <= index < len(kv)]]
        weights = (scale * query @ keys.T).exp()
        sums.append(weights.sum(1))
        outputs.append(weights / (sums[-1] + (0 if sinks is None else sinks.double().exp()))[:, None] @ keys[:, :512])
    return torch.stack(outputs), torch.stack(sums).log()


def assert_results(out, lse, expected):
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_close(out, expected[0])
    assert_close(lse, expected[1], rms=2.0**-9)  # The FP8 cache's keys may be rounded to bfloat16.


def test_vllms_prefill(launched):
    (q, kv, indices), lengths = operands(3), [12, 4, 0]
    buffer = torch.zeros(3, 4, 512, dtype=torch.bfloat16)
    out, _, lse = flash_mla_sparse_fwd(
        q, kv[:, None], indices[:, None], SCALE, topk_length=torch.tensor(lengths).int(), out=buffer[:, :3]
    )
    assert_results(buffer[:, :3], lse, formula(q, kv, indices, lengths))
    assert out.data_ptr() == buffer.data_ptr()
    assert not buffer[:, 3].any()
    assert launched


def test_sglangs_prefill_with_sinks_that_leave_the_log_sum_exp_alone():
    (q, kv, indices), lengths, sinks = operands(3), [12, 4, 0], torch.tensor([3.0, -torch.inf, torch.inf])
    out, _, lse = flash_mla_sparse_fwd(
        q,
        kv[:, None],
        indices[:, None],
        SCALE,
        512,
        sinks,
        torch.tensor(lengths),
        use_legacy=True,
        return_log2_lse=True,
    )
    assert_results(out, lse * math.log(2), formula(q, kv, indices, lengths, sinks))


def test_lmdeploys_view_of_overlapping_rows():
    q, kv, indices = operands(2)
    out, _, lse = flash_mla_sparse_fwd(
        q, kv.as_strided((47 * 9 + 1, 1, 576), (64, 576, 1)), indices[:, None] * 9, sm_scale=SCALE
    )
    assert_results(out, lse, formula(q, kv, indices))


def vllm(q, cache, indices, lengths):
    return flash_mla_with_kvcache(
        q=q,
        k_cache=cache,
        block_table=torch.empty(2, 1, dtype=torch.int32),
        head_dim_v=512,
        cache_seqlens=torch.ones(2).int(),
        tile_scheduler_metadata=get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=indices,
        softmax_scale=SCALE,
        topk_length=lengths,
    )


def sglang(q, cache, indices, lengths):
    seqlens = torch.ones(2).int()
    schedule, splits = flash_mla.get_mla_decoding_metadata(seqlens, 64, 1, 64, True, 12, use_legacy=True)
    assert (schedule.dtype, splits.shape) == (torch.int32, (3,))
    unused = ("attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length", "descale_q", "descale_k")
    return flash_mla_with_kvcache(
        q=q,
        k_cache=cache.view(torch.float8_e4m3fn),
        block_table=torch.empty(2, 0, dtype=torch.int32),
        cache_seqlens=seqlens,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=splits),
        softmax_scale=SCALE,
        causal=False,
        is_fp8_kvcache=True,
        indices=indices,
        topk_length=lengths,
        use_legacy=True,
        kv_format="V32",
        **dict.fromkeys(unused),
    )


def lmdeploy(q, cache, indices, _):
    seqlens = torch.ones(2).int()
    schedule, splits = get_mla_metadata(seqlens, 6, num_heads_k=1, num_heads_q=6, is_fp8_kvcache=True, topk=12)
    assert splits is None
    return flash_mla_with_kvcache(
        q,
        k_cache=cache.view(torch.float8_e4m3fn),
        block_table=torch.zeros(2, 3),
        cache_seqlens=seqlens,
        head_dim_v=512,
        softmax_scale=SCALE,
        tile_scheduler_metadata=schedule,
        num_splits=splits,
        causal=False,
        is_fp8_kvcache=True,
        indices=indices,
    )


@pytest.mark.parametrize("engine", [vllm, sglang, lmdeploy])
def test_an_engines_decoding(engine):
    q, kv, indices = operands(2, 2)
    cache, exact = quantized(kv)
    out, lse = engine(q, cache, indices, torch.tensor([7, 4], dtype=torch.int32))
    assert (out.shape, lse.shape) == ((2, 2, 3, 512), (2, 3, 2))
    expected = formula(q.flatten(0, 1), exact, indices.flatten(0, 1), None if engine is lmdeploy else [7, 7, 4, 4])
    assert_results(out.flatten(0, 1), lse.mT.flatten(0, 1), expected)


def test_decoding_from_a_float_cache_with_the_default_scale(backend):
    q, kv, indices = operands(2, 1)
    out, lse = flash_mla_with_kvcache(
        q, kv.view(3, 16, 1, 576), None, None, 512, None, indices=indices, backend=backend
    )
    assert_results(out[:, 0], lse[..., 0], formula(q[:, 0], kv, indices[:, 0], scale=1 / 24))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"indices": None}, NotImplementedError, "dense attention"),
        (lambda: {"k_cache": torch.zeros(3, 16, 1, 352).byte()}, NotImplementedError, "got 352: FP4"),
        (lambda: {"extra_k_cache": torch.zeros(1)}, NotImplementedError, "extra_k_cache is not supported"),
        (lambda: {"enable_batch_invariant": True}, NotImplementedError, "enable_batch_invariant is not"),
        (lambda: {"kv_format": "V32_NO_ROPE"}, NotImplementedError, "kv_format must be"),
        (lambda: {"causal": True}, ValueError, "causal must be False"),
        (lambda: {"is_fp8_kvcache": False}, TypeError, "k_cache, with is_fp8_kvcache=False, must have dtype"),
        (lambda: {"indices": torch.zeros(1, 2, 4).int()}, ValueError, r"indices must have shape .*\[2, 1, \*\]"),
        (lambda: {"topk_length": torch.zeros(3).int()}, ValueError, "topk_length must have shape"),
        (lambda: {"attn_sink": torch.zeros(1)}, ValueError, "attn_sink must have shape"),
        (lambda: {"out": torch.zeros(2, 4, 3, 512).bfloat16()}, ValueError, "out must have shape"),
    ],
)
def test_refusals(changes, error, message):
    q, kv, indices = operands(2, 1)
    arguments = {"k_cache": quantized(kv)[0], "is_fp8_kvcache": True, "indices": indices, "head_dim_v": 512}
    unread = dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(q, **arguments | unread | changes())
