"""Random shapes, strides, dtypes and masks, against the reference."""

import torch

import padded_attn
from kernel_shared import assert_close
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.decoding import draw_step, in_float64
from kernel_shared.testing import assert_same_bits, prefer_family, runs_hopper_kernels
from padded_attn._append.call import append
from padded_attn._attention import tuning

SIZES = [(64, 64), (128, 128), (72, 72), (64, 128), (16, 40), (7, 7), (256, 256), (192, 128), (96, 96)]


def random_mask(draws, device, batch, length):
    positions = torch.arange(length, device=device)
    rows = []
    for _ in range(batch):
        start, stop = sorted(draws.integer(0, length) for _ in range(2))
        run, scattered = (positions >= start) & (positions < stop), torch.rand(length, device=device)
        rows.append(draws.choice(run, ~run, positions < stop, positions >= start, scattered < 0.5, scattered < 0.02))
    return torch.stack(rows)


def test_attention(draws, device, make_inputs, check, monkeypatch, force_splits, force_fused_backward):
    if draws.form(False, True) and runs_hopper_kernels(device):
        prefer_family("pipelined", tuning, device, monkeypatch)
    dtype, sizes = draws.form(torch.float16, torch.bfloat16, torch.bfloat16, torch.float32), draws.form(*SIZES)
    heads, longest = draws.form((1, 1), (2, 2), (3, 1), (4, 2)), 1500 if device.type == "cuda" else 270
    batch, keys = draws.integer(1, 3 if device.type == "cuda" else 2), draws.integer(1, longest)
    queries = draws.choice(keys, keys, draws.integer(1, longest), draws.integer(1, 16))
    monkeypatch.setattr(tuning, "LONGEST_UNLISTED", draws.choice(0, longest))
    monkeypatch.setattr("padded_attn._common.attention.config.BRIEF_PAIRS", draws.choice(0, torch.inf))
    force_splits(3 if draws.form_number == 0 else draws.choice(1, 1, 2, 5))
    if draws.form_number % 4 == 1 and runs_hopper_kernels(device):
        force_fused_backward()
        inputs = make_inputs(batch, keys, heads, draws.form(*SIZES[:3]), torch.bfloat16, queries)
    else:
        inputs = draws.relaid(*make_inputs(batch, keys, heads, sizes, dtype, queries))
    mask_dtype = draws.form(torch.bool, torch.bool, torch.int64)
    masks = draws.relaid(*(random_mask(draws, device, batch, length).to(mask_dtype) for length in (keys, queries)))
    key_mask, query_mask = (draws.form(mask, mask, None) for mask in masks)
    options = {"causal": draws.choice(False, True), "scale": draws.choice(None, None, 0.05)}
    # Where a query sees one key, dq and dk cancel to zero.
    check(inputs, key_mask, torch.finfo(inputs[0].dtype).eps / 16 + 1e-6, query_mask=query_mask, **options)


def test_options(draws, device, make_inputs, check_options, monkeypatch, force_splits):
    if draws.form(False, True) and runs_hopper_kernels(device):
        prefer_family("pipelined", tuning, device, monkeypatch)
    dtype, sizes = draws.form(torch.float16, torch.bfloat16, torch.bfloat16, torch.float32), draws.form(*SIZES)
    heads, longest = draws.form((1, 1), (2, 2), (3, 1), (4, 2)), 1500 if device.type == "cuda" else 270
    packed, segmented = draws.form((False, False), (False, True), (True, False))
    batch, keys = 1 if packed else draws.integer(1, 2), draws.integer(1, longest)
    queries = keys if segmented else draws.choice(keys, draws.integer(1, longest), draws.integer(1, 16))
    monkeypatch.setattr("padded_attn._common.attention.config.BRIEF_PAIRS", draws.choice(0, torch.inf))
    force_splits(draws.choice(1, 1, 2, 5))
    inputs = make_inputs(batch, keys, heads, sizes, dtype, queries)
    options = {
        "causal": draws.choice(False, True),
        "window": (draws.form(None, draws.integer(0, keys)), draws.choice(None, draws.integer(0, queries))),
        "softcap": draws.form(None, 2.0),
        "sinks": draws.form(None, 2 * torch.randn(heads[0], device=device)),
        "dropout_p": draws.form(0.0, 0.2),
    }
    if packed:
        count, inputs = draws.integer(2, 8), [x[0] for x in inputs]
        for name, length in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
            options[name] = torch.tensor(sorted(draws.integer(0, length) for _ in range(count)), device=device)
    else:
        shape = [draws.choice(size, size, 1) for size in (batch, heads[0], queries, keys)]
        bias = torch.randn(shape, device=device)
        options["bias"] = draws.form(None, bias.to(dtype), bias > -1)
        for name, length in (("key_mask", keys), ("query_mask", queries)):
            options[name] = draws.form(None, random_mask(draws, device, batch, length))
    if segmented:
        runs = (torch.rand(batch, keys, device=device) < draws.choice(2, 20) / keys).cumsum(1)
        options["segment_ids"] = runs % draws.choice(3, keys)
    check_options(inputs, torch.finfo(dtype).eps / 16 + 1e-6, **options)


def test_paged(draws, device, monkeypatch):
    step = draw_step(padded_attn, draws, device, monkeypatch)
    step["sinks"] = draws.form(None, 2 * torch.randn(step["q"].shape[-2], device=device))
    step |= {"window": draws.form(None, (draws.integer(0, 500), None)), "softcap": draws.form(None, 2.0)}
    out, lse = padded_attn.paged_attention(**step, return_lse=True, backend="triton")
    expected_out, expected_lse = padded_attn.reference.paged_attention(**in_float64(step), return_lse=True)
    assert_close(out, expected_out)
    assert_close(lse, expected_lse, rms=RMS_FLOOR[out.dtype], name="lse")


def test_appending(draws, device, monkeypatch):
    step = draw_step(padded_attn, draws, device, monkeypatch)
    caches, lengths, tokens = (step["k_cache"], step["v_cache"]), step["cache_seqlens"], draws.integer(1, 40)
    new = draws.relaid(*(torch.randn(len(lengths), tokens, *x.shape[2:], device=device).to(x.dtype) for x in caches))
    expected = [x.clone() for x in caches]
    append(*new, *expected, lengths - 3, step["block_table"], backend="reference")
    append(*new, *caches, lengths - 3, step["block_table"], backend="triton")
    assert_same_bits(caches, expected)
