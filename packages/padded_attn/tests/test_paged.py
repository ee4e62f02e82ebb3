"""`paged_attention` agrees with the reference in float64 in every kernel."""

import math
from functools import partial

import pytest
import torch

import padded_attn
from kernel_shared import assert_close, testing
from kernel_shared.decoding import Requests, choose_decoding, in_float64
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits
from padded_attn import padded_attention, paged_attention, reference

MIXED = Requests([300, 40, 7, 290, 5], [1, 0, 3, 150, 9])


@pytest.fixture(params=["portable", "portable, split", "hopper", "hopper, split"])
def chunk_kernels(request, device, monkeypatch, launched):
    """For a test with a chunk of a prompt, which must reach that family's kernel."""
    hopper = "hopper" in request.param
    choose_decoding(padded_attn, device, monkeypatch, hopper=hopper, split="split" in request.param)
    yield
    assert launched and ("decode_kernel_sm90" in launched) == hopper


def check(step, **options):
    actual = paged_attention(**step, **options, return_lse=True, backend="triton")
    expected = reference.paged_attention(**in_float64(step | options), return_lse=True)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], rms=1e-3 if "softcap" in options else None, name="lse")
    return actual


def gathered(step, request, length):
    return [step[x][step["block_table"][request]].flatten(0, 1)[None, :length] for x in ("k_cache", "v_cache")]


def test_the_reference_is_causal_attention_to_each_requests_keys(device):
    step = Requests([30, 9, 2], [4, 0, 3], (4, 2), page_size=4, dtype=torch.float64).arguments(device)
    step["block_table"][0, 5] = 99
    options = {"window": (12, None), "softcap": 2.0, "sinks": torch.randn(4, device=device), "return_lse": True}
    actual = reference.paged_attention(**step, **options)
    step["block_table"][0, 5] = 0
    for request, rows, length in ((0, slice(4), 30), (2, slice(4, 7), 2)):
        real = torch.arange(length, device=device)[None] // 4 != 5
        inputs = step["q"][None, rows], *gathered(step, request, length), real
        for got, wanted in zip(actual, reference.padded_attention(*inputs, causal=True, **options), strict=True):
            assert_close(got[None, rows], wanted)


def test_any_mix_of_requests_and_tokens_outside_them(device, chunk_kernels):
    step = MIXED.arguments(device)
    step["q"] = torch.nn.functional.pad(step["q"], (0, 0, 0, 0, 5, 20), value=math.nan)
    step["cu_seqlens_q"] += 5
    out, lse = check(step)
    assert not out[:5].any() and not out[-20:].any() and (lse[-20:] == -math.inf).all()


def test_all_options_together(device, chunk_kernels):
    step = Requests([620, 10, 200], [130, 30, 2], (2, 2), page_size=64, dtype=torch.bfloat16).arguments(device)
    starts = torch.tensor([[0, 333], [0, 3], [199, 200]], device=device)
    step["v_cache"][step["block_table"][0, 0]] = math.nan  # Before the first request's windows.
    check(step, window=(400, 7), softcap=3.0, sinks=torch.tensor([1.0, 4.0], device=device), seq_start=starts)


def test_pages_outside_the_pool_are_hidden(device, chunk_kernels):
    step = Requests([450, 200, 40], [40, 1, 35], (1, 1)).arguments(device)
    step["block_table"] = table = step["block_table"].long()
    table[0, 3], table[0, 12], table[1, 12], table[2] = -7, len(step["k_cache"]), 2**32, 2**40
    assert not check(step)[0][41:].any()


@pytest.mark.parametrize(("sizes", "page_size"), [((80, 80), 32), ((192, 128), 16), ((256, 256), 128)])
def test_head_sizes_on_hopper(device, monkeypatch, launched, sizes, page_size):
    choose_decoding(padded_attn, device, monkeypatch, hopper=True, split=False)
    check(Requests([200, 70], [43, 2], (1, 1), sizes, page_size).arguments(device))
    assert "decode_kernel_sm90" in launched


def test_one_page_of_any_size_for_each_request(device, chunk_kernels):
    step = Requests([150, 99], 70, (1, 1), page_size=None).arguments(device)
    out = check(step)
    swapped = {name: step[name].flip(0) for name in ("k_cache", "v_cache")}
    assert_close(check(step | swapped | {"block_table": torch.tensor([[1], [0]], device=device)})[0], out[0].double())


def test_chunks_beyond_the_first_block_of_requests(device, chunk_kernels):
    check(Requests([3] * 129 + [140, 200], [1, *[0] * 127, 1, 40, 2], (1, 1)).arguments(device))


def test_boundaries_that_decrease_stay_in_bounds(device, chunk_kernels):
    step = Requests([90] * 5, [8] * 5, (1, 1)).arguments(device)
    step["cu_seqlens_q"] = torch.tensor([2**40, -3, 38, 1, 99, 7], device=device)
    before = {name: x.clone() for name, x in step.items()}
    assert paged_attention(**step, backend="triton").shape == step["q"].shape
    assert_same_bits(step, before)


def test_float32_and_any_strides(device):
    step = Requests([70, 33], [20, 1], (3, 1), (7, 40), 4, torch.float32).arguments(device)
    check({name: testing.scrambled(x) for name, x in step.items()})


def test_pages_beyond_32_bits(device):
    step = Requests([20], 2).arguments(device)
    check(step | {"k_cache": testing.spread_out(step["k_cache"], 0)})


@pytest.mark.parametrize("empty", ["queries", "requests", "pool", "table"])
def test_empty_tensors(device, backend, empty):
    step, sinks = (
        Requests([20, 5], [0, 0] if empty == "queries" else [2, 1]).arguments(device),
        torch.ones(2, device=device),
    )
    for name, kept in {
        "requests": {"block_table": 0, "cache_seqlens": 0, "cu_seqlens_q": 1},
        "pool": {"k_cache": 0, "v_cache": 0},
    }.get(empty, {}).items():
        step[name] = step[name][:kept]
    if empty == "table":
        step["block_table"] = step["block_table"][:, :0]
    out, lse = paged_attention(**step, sinks=sinks, return_lse=True, backend=backend)
    assert out.shape == step["q"].shape and not out.any()
    assert_close(lse, torch.full_like(lse, -math.inf if empty == "requests" else 1))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("cu_seqlens_q", lambda _: None, ValueError, "unless cu_seqlens_q is given"),
        ("q", lambda q: q[None], ValueError, r"q must have shape \[T, HQ, K\]"),
        ("cu_seqlens_q", lambda x: x[:0], ValueError, r"cu_seqlens_q must have shape \[B \+ 1\]"),
        ("v_cache", lambda v: v[1:], ValueError, r"v_cache must have shape \[pages, P, H, V\]"),
        ("block_table", lambda x: x[:1], ValueError, "block_table must have shape"),
        ("block_table", lambda x: x.float(), TypeError, "block_table must have dtype"),
        ("cache_seqlens", lambda x: x[:1], ValueError, "cache_seqlens must have shape"),
        ("window", lambda _: (-1, 0), ValueError, "window's left side"),
        ("softcap", lambda _: 0, ValueError, "softcap must be"),
        ("sinks", lambda _: 1.0, TypeError, "sinks must be a tensor"),
    ],
)
def test_refusals(device, backend, name, change, error, message):
    step = Requests([20, 5], [2, 1]).arguments(device)
    with pytest.raises(error, match=message):
        paged_attention(**step | {name: change(step.get(name))}, backend=backend)


def test_a_page_size_must_be_a_power_of_two(device, backend):
    with pytest.raises(ValueError, match="must be a power of two, got 12"):
        paged_attention(**Requests([20], page_size=12).arguments(device), backend=backend)


def test_every_parameter_counts(device):
    def setting(lengths, queries, start, scale, window, softcap, return_lse):
        step = Requests([32, 32], queries).arguments(device)
        for name in ("k_cache", "v_cache"):
            step[name].normal_()
        step["block_table"] = torch.arange(4, device=device).view(2, 2) + return_lse
        step |= {"cache_seqlens": torch.tensor(lengths, device=device), "sinks": torch.randn(2, device=device)}
        step["seq_start"] = torch.full((2,), start, device=device)
        return step | {"scale": scale, "window": window, "softcap": softcap, "return_lse": return_lse}

    first, second = (
        setting([30, 9], [2, 1], 0, 0.1, (8, 0), 2.0, False),
        setting([25, 9], [1, 2], 5, 0.9, (4, 0), 3.0, True),
    )
    assert_every_parameter_counts(paged_attention, first, second)


def test_autocast_and_no_gradient(device, backend):
    step = Requests([40, 9]).arguments(device)
    leaves = {name: step[name].float().requires_grad_() for name in ("q", "k_cache", "v_cache")}
    with torch.autocast(device.type, torch.float16):
        out = paged_attention(**step | leaves, backend=backend)
    assert not out.requires_grad
    assert_same_bits(out, paged_attention(**step, backend=backend))


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(paged_attention)
    for lengths, queries, stance in (
        ([48, 9, 90], [1, 2, 4], "default"),
        ([7, 99] * 4, [3, 6] * 4, "fail_on_recompile"),
    ):
        step = Requests(lengths, queries, (10, 2)).arguments(device)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(**step, window=(30, 0)), paged_attention(**step, window=(30, 0)))


@pytest.mark.gpu
def test_a_graph_sees_lengths_boundaries_and_tables_that_are_edited(device):
    step = Requests([5000, 700, 3000, 64], [300, 1, 4, 1], (8, 2), (128, 128)).arguments(device)
    graph, results = testing.captured(partial(paged_attention, **step, return_lse=True))
    step["block_table"].copy_(step["block_table"].flip(0))
    step["cache_seqlens"].copy_(step["cache_seqlens"].flip(0) - 3)
    step["cu_seqlens_q"].copy_(torch.tensor([0, 1, 200, 200, 202]))
    graph.replay()
    assert_same_bits(results, check(step))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "page_size"), [(64, 16), (128, 16), (128, 256)])
def test_a_full_size_batch_equals_unpaged_attention(device, size, page_size):
    lengths, queries = [131072, 9000, 20000, *range(1, 3000, 20)], [2, 3000, 100, *[1] * 150]
    step = Requests(lengths, queries, (8, 2), (size, size), page_size, torch.bfloat16).arguments(device)
    outs = paged_attention(**step).split(queries)
    for request, q in enumerate(step["q"].split(queries)):
        k, v = (x.float() for x in gathered(step, request, lengths[request]))
        assert_close(outs[request][None], padded_attention(q[None].float(), k, v, causal=True))


def test_programs_take_the_jobs_beyond_a_typical_steps_in_turn(device, monkeypatch):
    choose_decoding(padded_attn, device, monkeypatch, hopper=False, split=False)
    check(Requests([70] * 9, [16, 16, *[0] * 6, 4], (8, 1)).arguments(device))
