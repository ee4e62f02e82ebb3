"""Random shapes, strides, dtypes, gates and sequences, against the reference."""

import itertools

import pytest
import torch

import forgetting_attn
from forgetting_attn import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn, reference
from forgetting_attn._attention import launch_splits, tuning
from kernel_shared import assert_close
from kernel_shared.decoding import draw_step, in_float64
from kernel_shared.testing import assert_same_bits, output_and_grads, prefer_family, runs_hopper_kernels

DTYPES = torch.float16, torch.bfloat16, torch.bfloat16, torch.float32
SIZES = [(64, 64), (128, 128), (72, 72), (64, 128), (16, 40), (7, 7), (256, 256)]
HEADS = [(1, 1), (2, 2), (3, 1), (4, 2)]
GATES = [(-0.001, 0), (-0.1, -0.01), (-1, 0), (-0.02, 0.02)]


def choose_kernels(draws, device, monkeypatch):
    if draws.form(False, True) and runs_hopper_kernels(device):
        prefer_family("pipelined", tuning, device, monkeypatch)


def indices(draws, device, values):
    return draws.relaid(torch.tensor(values, device=device, dtype=draws.form(torch.int32, torch.int64)))[0]


@pytest.mark.parametrize("splits", [None, 3])
def test_attention(draws, device, make_inputs, check, monkeypatch, splits):
    choose_kernels(draws, device, monkeypatch)
    if splits is not None:
        monkeypatch.setattr(launch_splits, "count_splits", lambda *_: splits)
    dtype, sizes, heads = draws.form(*DTYPES), draws.form(*SIZES), draws.form(*HEADS)
    keys = draws.integer(1, 1500 if device.type == "cuda" else 300)
    batch, queries = draws.integer(1, 2), draws.choice(keys, draws.integer(1, keys))
    options = {"window_size": draws.choice(None, None, draws.integer(1, keys)), "scale": draws.choice(None, 0.05)}
    sequences = draws.form("plain", "packed", "left-padded")
    if sequences == "packed":
        batch, queries = 1, keys
        boundaries = sorted(draws.integer(0, keys) for _ in range(draws.integer(2, 6)))
        options["cu_seqlens"] = indices(draws, device, boundaries)
    elif sequences == "left-padded":
        options["seq_start"] = indices(draws, device, [draws.integer(-2, keys + 2) for _ in range(batch)])
    *inputs, gates = make_inputs(batch, keys, heads, sizes, dtype, queries, draws.choice(*GATES))
    gates[torch.rand_like(gates) < draws.choice(0, 0, 0.01)] = -torch.inf
    # Where a query sees one key, dq, dk and dg cancel to zero.
    check(draws.relaid(*inputs, gates), atol=torch.finfo(dtype).eps / 16 + 1e-6, **options)


def test_crowded_rows(draws, device, make_inputs, check, monkeypatch):
    choose_kernels(draws, device, monkeypatch)
    dtype, sizes, heads = draws.form(*DTYPES), draws.form(*SIZES), draws.form(*HEADS)
    lengths = [draws.integer(0, draws.choice(1, 12)) for _ in range(30)]
    for _ in range(5 if device.type == "cuda" else 1):
        lengths[draws.integer(0, 29)] = draws.integer(1, 300)
    boundaries = list(itertools.accumulate(lengths))
    keys = boundaries[-1] + draws.integer(1, 20)
    *inputs, gates = make_inputs(1, keys, heads, sizes, dtype, keys, draws.choice(*GATES))
    gates[torch.rand_like(gates) < draws.choice(0, 0, 0.01)] = -torch.inf
    options = {
        "cu_seqlens": indices(draws, device, boundaries),
        "window_size": draws.choice(None, draws.integer(1, 200)),
    }
    check(draws.relaid(*inputs, gates), atol=torch.finfo(dtype).eps / 16 + 1e-6, **options)


def test_bad_boundaries_leave_the_inputs_alone(draws, device, make_inputs, monkeypatch):
    """The results mean nothing. The `memcheck` session sees whether an access strays."""
    force = draws.choice(False, True) and runs_hopper_kernels(device)
    prefer_family("pipelined" if force else "portable", tuning, device, monkeypatch)
    keys = draws.integer(1, 900 if device.type == "cuda" else 140)
    inputs = make_inputs(keys=keys, heads=(1, 1), gates=draws.choice(*GATES))
    before = [x.clone() for x in inputs]
    count = draws.choice(5, 40)
    values = [draws.choice(-(2**40), 2**40, *(draws.integer(-9, keys + 9) for _ in range(4))) for _ in range(count)]
    options = {"cu_seqlens": torch.tensor(values, device=device), "backend": "triton"}
    output_and_grads(lambda *x: parallel_forgetting_attn(*x, **options), inputs, torch.ones_like(inputs[0]))
    assert_same_bits(list(inputs), before)


def test_decoding(draws, device, make_inputs):
    dtype, sizes, heads = draws.form(*DTYPES), draws.form(*SIZES), draws.form(*HEADS, (20, 1))
    batch, capacity = draws.integer(1, 3), draws.integer(1, 5000 if device.type == "cuda" else 600)
    q, *caches = make_inputs(batch, capacity, heads, sizes, dtype, 1, draws.choice(*GATES))
    lengths, starts = (
        indices(draws, device, [draws.choice(-5, 2**31 - 1, *[draws.integer(0, most)] * 6) for _ in range(batch)])
        for most in (capacity, capacity // 2)
    )
    for cache in caches:
        cache[torch.arange(capacity, device=device) >= lengths[:, None]] = torch.nan
    tensors = draws.relaid(q, *caches)
    options = {"seq_start": draws.form(None, starts), "window_size": draws.choice(None, draws.integer(1, capacity))}
    expected = reference.forgetting_attn_decode(*(x.double() for x in tensors), lengths, **options)
    assert_close(forgetting_attn_decode(*tensors, lengths, **options, backend="triton"), expected)


def test_paged_decoding(draws, device, monkeypatch):
    step = draw_step(forgetting_attn, draws, device, monkeypatch, draws.choice(*GATES))
    window_size = draws.form(None, draws.integer(1, 500))
    expected = reference.forgetting_attn_decode(**in_float64(step), window_size=window_size)
    assert_close(forgetting_attn_decode(**step, window_size=window_size, backend="triton"), expected)

    of_gates = {name: step[name] for name in ("g_cache", "cache_seqlens", "seq_start", "block_table")}
    options = {"key_heads": step["k_cache"].shape[2], "prune_tol": 0.1}
    counts = count_forgotten(**of_gates, logit_bound=1, **options, backend="triton")
    fewest, most = (reference.count_forgotten(**of_gates, logit_bound=bound, **options) for bound in (1.01, 1))
    assert ((fewest <= counts) & (counts <= most)).all()
