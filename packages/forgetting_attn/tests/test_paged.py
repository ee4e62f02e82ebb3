"""Decoding from pages, and with several queries, agrees with the reference in float64 in every kernel."""

import math
from functools import partial

import pytest
import torch

import forgetting_attn
from forgetting_attn import forgetting_attn_decode, reference
from kernel_shared import assert_close, testing
from kernel_shared.decoding import Requests, choose_decoding, in_float64
from kernel_shared.testing import assert_same_bits

Gated = partial(Requests, gates=(-0.02, 0))
MIXED = Gated([300, 40, 7, 290, 5], [1, 0, 3, 150, 9])


@pytest.fixture(params=["portable", "portable, split", "hopper", "hopper, split"])
def chunk_kernels(request, device, monkeypatch, launched):
    """For a test with a chunk of a prompt, which must reach that family's kernel."""
    hopper = "hopper" in request.param
    choose_decoding(forgetting_attn, device, monkeypatch, hopper=hopper, split="split" in request.param)
    yield
    assert launched and ("decode_kernel_sm90" in launched) == hopper


def check(step, **options):
    out = forgetting_attn_decode(**step, **options, backend="triton")
    assert_close(out, reference.forgetting_attn_decode(**in_float64(step), **options))
    return out


def test_the_reference_gives_the_last_rows_of_attention(device):
    step = Gated([30, 9, 21], [4, 0, 21], (4, 2), page_size=4, dtype=torch.float64).arguments(device)
    step["block_table"][0, 2] = -1
    starts = torch.tensor([[0, 17], [0, 0], [0, 0]], device=device)
    out = reference.forgetting_attn_decode(**step, seq_start=starts)
    for request, head, rows, tokens in (
        (0, 0, slice(4), [*range(8), *range(12, 30)]),
        (0, 1, slice(4), range(17, 30)),
        (2, 1, slice(4, 25), range(21)),
    ):
        tokens, group = torch.tensor(tokens, device=device), slice(2 * head, 2 * head + 2)
        k, v, g = (step[f"{x}_cache"][step["block_table"][request, tokens // 4], tokens % 4][None] for x in "kvg")
        q, k, v = step["q"][None, rows, group], k[:, :, head, None], v[:, :, head, None]
        assert_close(out[None, rows, group], reference.parallel_forgetting_attn(q, k, v, g[..., group]))


@pytest.mark.parametrize("page_size", [None, 16, 256])
def test_any_mix_of_requests(device, chunk_kernels, page_size):
    check(MIXED._replace(page_size=page_size).arguments(device))


@pytest.mark.parametrize("sizes", [(192, 128), (256, 256)])
def test_wide_heads(device, chunk_kernels, sizes):
    check(Gated([330, 9], [140, 1], (2, 1), sizes).arguments(device), window_size=250)


def test_a_window_starts_and_missing_pages(device, chunk_kernels):
    step = Gated([620, 400], 70, (2, 2), dtype=torch.bfloat16).arguments(device)
    step["block_table"][1, 9] = 10**6
    starts = torch.tensor([[0, 333], [21, 390]], device=device)
    for cache in ("k_cache", "v_cache", "g_cache"):  # Before the first request's windows.
        step[cache][step["block_table"][0, :3]] = math.nan
    check(step, window_size=500, seq_start=starts)


@pytest.mark.parametrize("gate", [-math.inf, -1e8])
def test_a_closed_gate_among_the_queries_cuts_off_only_later_ones(device, chunk_kernels, gate):
    step = Gated([300, 200], [70, 3], (1, 1), page_size=None).arguments(device)
    step["g_cache"][0, 260] = step["g_cache"][1, 198] = gate
    out = check(step)
    step["v_cache"][0, :260] = step["v_cache"][1, :198] = 60000
    after = [*range(30, 70), 71, 72]
    assert_same_bits(forgetting_attn_decode(**step, backend="triton")[after], out[after])


def test_positive_gates_and_more_queries_than_keys(device, chunk_kernels):
    out = check(Gated([400, 50], 70, (1, 1), gates=(-0.05, 0.1)).arguments(device))
    assert not out[1, :20].any()


@pytest.mark.parametrize(("queries", "heads"), [(2, (8, 2)), (5, (6, 2)), (16, (5, 1)), (3, (40, 1))])
def test_speculative_tokens(device, queries, heads):
    check(Gated([150, 2, 33], queries, heads, page_size=2).arguments(device))


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(forgetting_attn_decode)
    for lengths, queries, stance in (
        ([48, 9, 90], [1, 2, 4], "default"),
        ([7, 99] * 4, [3, 6] * 4, "fail_on_recompile"),
    ):
        step = Gated(lengths, queries, (10, 2)).arguments(device)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(**step), forgetting_attn_decode(**step))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_long_chunk_equals_the_training_kernel(device, size):
    step = Gated([9000], 3000, (8, 2), (size, size), 64, torch.bfloat16, gates=(-0.002, 0)).arguments(device)
    k, v, g = (step[f"{x}_cache"][step["block_table"]].flatten(1, 2)[:, :9000].float() for x in "kvg")
    expected = forgetting_attn.parallel_forgetting_attn(step["q"].float(), k, v, g)
    assert_close(forgetting_attn_decode(**step), expected)
