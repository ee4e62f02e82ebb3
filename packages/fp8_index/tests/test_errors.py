"""Bad arguments are refused by name."""

import pytest
import torch

from fp8_index import fp8_index


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: [1.0], TypeError, "q must be a tensor, got list"),
        ("q", lambda q: q[0], ValueError, r"q must have shape .* got \[16, 32\]"),
        ("q", lambda q: q.view(torch.float8_e5m2), TypeError, "q must have dtype .* got torch.float8_e5m2"),
        ("q_s", lambda q_s: q_s.half(), TypeError, "q_s must have dtype .* got torch.float16"),
        ("q_s", lambda q_s: q_s[:9], ValueError, r"q_s must have shape .*\[10, 16\], got \[9, 16\]"),
        ("k_cache", lambda k: k.view(torch.uint8), TypeError, "k_cache must have dtype .* got torch.uint8"),
        ("k_cache", lambda k: k[..., :8], ValueError, r"k_cache must have shape .*32\], got \[15, 16, 8\]"),
        ("k_s_cache", lambda k_s: k_s[..., None], ValueError, r"k_s_cache must have shape .* got \[15, 16, 1\]"),
        ("k_s_cache", lambda k_s: k_s.to("meta"), ValueError, "k_s_cache must be on .* got meta"),
        ("cu_seqlen_q", lambda cu: cu[1:], ValueError, r"cu_seqlen_q must have shape .*\[4\], got \[3\]"),
        ("k_seqlens", lambda lengths: lengths.float(), TypeError, "k_seqlens must have dtype .* got torch.float32"),
        ("k_seqlens", lambda lengths: lengths[None], ValueError, r"k_seqlens must have shape .* got \[1, 3\]"),
        ("block_offset", lambda table: table[:2], ValueError, r"block_offset must have shape .* got \[2, 5\]"),
        ("block_offset", lambda table: table.to("meta"), ValueError, "block_offset must be on .* got meta"),
    ],
)
def test_bad_tensors(make_batch, backend, name, change, error, message):
    batch = make_batch()
    with pytest.raises(error, match=message):
        fp8_index(**batch | {name: change(batch[name])}, backend=backend)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_q_seqlen": -1}, ValueError, "max_q_seqlen must be at least 0, got -1"),
        ({"max_k_seqlen": 64.0}, TypeError, "max_k_seqlen must be an int, got float"),
        ({"causal": 1}, TypeError, "causal must be a bool, got int"),
        ({"return_row_k_seqlens": None}, TypeError, "return_row_k_seqlens must be a bool"),
        ({"trim_causal_tail": "yes"}, TypeError, "trim_causal_tail must be a bool"),
        ({"compress_ratio": 0}, ValueError, "compress_ratio must be at least 1, got 0"),
        ({"compress_ratio": 4}, ValueError, "compress_ratio must be 1 without raw_k_seqlens, got 4"),
        ({"raw_k_seqlens": [9, 9, 9]}, ValueError, "raw_k_seqlens must be None unless causal"),
        ({"raw_k_seqlens": [9, 9], "causal": True}, ValueError, r"raw_k_seqlens must have shape .* got \[2\]"),
    ],
)
def test_bad_options(device, make_batch, backend, options, error, message):
    options = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in options.items()}
    with pytest.raises(error, match=message):
        fp8_index(**make_batch(), **options, backend=backend)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"heads": 0}, "1 to 128 heads, got 0"),
        ({"heads": 129}, "1 to 128 heads, got 129"),
        ({"size": 48}, "head size in .* got 48"),
        ({"page_size": 8}, "page size in .* got 8"),
        ({"page_size": 48}, "page size in .* got 48"),
    ],
)
def test_only_the_reference_takes_any_size(make_batch, sizes, message):
    batch = make_batch(**sizes)
    assert fp8_index(**batch, backend="reference")[0, :70].isfinite().all()
    with pytest.raises(ValueError, match=message):
        fp8_index(**batch, backend="triton")


def test_too_many_columns(make_batch):
    with pytest.raises(ValueError, match="max_k_seqlen must be at most 1073741824, got 2147483648"):
        fp8_index(**make_batch(), max_k_seqlen=2**31, backend="triton")


@pytest.mark.parametrize("names", [("q", "k_cache"), ("q_s", "k_s_cache")])
def test_only_the_reference_takes_float64(make_batch, names):
    batch = make_batch()
    batch |= {name: batch[name].double() for name in names}
    assert fp8_index(**batch, backend="reference").dtype == torch.float64
    with pytest.raises(TypeError, match=rf"{names[0]} must have dtype .* got torch\.float64"):
        fp8_index(**batch, backend="triton")


def test_only_the_reference_differentiates(make_batch):
    batch = make_batch()
    q_s = batch["q_s"].requires_grad_()
    fp8_index(**batch, backend="reference")[:, :9].sum().backward()
    assert q_s.grad.isfinite().all()
    with pytest.raises(ValueError, match="must not require a gradient"):
        fp8_index(**batch, backend="triton")
    with torch.no_grad():
        assert not fp8_index(**batch, backend="triton").requires_grad
