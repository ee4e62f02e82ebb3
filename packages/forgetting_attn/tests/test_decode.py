"""Decoding agrees with the reference in float64, however the keys are split."""

import math
from functools import partial

import pytest
import torch

import forgetting_attn
from forgetting_attn import forgetting_attn_decode, reference
from forgetting_attn._common import internals
from forgetting_attn._common.attention.decode import tuning
from forgetting_attn._decode import ops
from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits


@pytest.fixture
def make_step(make_inputs, device):
    """The arguments of a step, with NaN beyond each request's length."""

    def make(lengths, capacity=None, heads=(2, 1), **options):
        q, *caches = make_inputs(len(lengths), capacity or max(lengths), heads, queries=1, **options)
        lengths = torch.tensor(lengths, device=device)
        for cache in caches:
            cache[torch.arange(cache.shape[1], device=device) >= lengths[:, None]] = math.nan
        return q, *caches, lengths

    return make


@pytest.fixture
def force_tiles(monkeypatch):
    def force(row):
        monkeypatch.setattr(tuning, "select_tiles", lambda *_: row)
        testing.forget_prepared_calls()

    return force


def check(step, **options):
    out = forgetting_attn_decode(*step, **options, backend="triton")
    assert out.dtype == step[0].dtype
    assert_close(out, reference.forgetting_attn_decode(*(x.double() for x in step[:4]), step[4], **options))
    return out


def test_the_reference_is_the_last_row_of_attention(make_step, device):
    *tensors, lengths = step = make_step([30, 7], 40, (4, 2), dtype=torch.float64)
    starts = torch.tensor([2, 4], device=device)
    out = reference.forgetting_attn_decode(*step, 0.3, window_size=20, seq_start=starts)
    for row, (start, stop) in enumerate(zip(starts, lengths, strict=True)):
        q, *caches = (x[row, None] for x in tensors)
        assert_close(
            out[row, None], reference.parallel_forgetting_attn(q, *(x[:, start:stop] for x in caches), 0.3, 20)
        )


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype"),
    [
        ((2, 2), (64, 64), torch.bfloat16),
        ((8, 2), (128, 128), torch.bfloat16),
        ((6, 2), (60, 100), torch.float16),
        ((20, 1), (256, 256), torch.float16),
        ((2, 1), (1, 3), torch.float16),
        ((2, 1), (64, 64), torch.float32),
    ],
)
def test_ragged_lengths(make_step, heads, sizes, dtype):
    out = check(make_step([530, 0, 1, 129], 544, heads, sizes=sizes, dtype=dtype, gates=(-0.005, 0)))
    assert not out[1].any()


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("table", ["HOPPER", "HOPPER_TALL", "PORTABLE", "FLOAT32"])
def test_every_row_of_the_tables(make_step, force_tiles, table, width):
    force_tiles(getattr(tuning, table)[width])
    check(make_step([300], 304, sizes=(width, width), dtype=torch.float32 if table == "FLOAT32" else torch.float16))


@pytest.mark.parametrize("window_size", [None, 1, 270, 2**40])
def test_windows_and_left_padding(make_step, device, window_size):
    step = make_step([600, 300, 40, 40], 608)
    starts = torch.tensor([10, 200, 39, 40], device=device)
    for cache in step[1:4]:
        cache[torch.arange(608, device=device) < starts[:, None]] = math.nan
    check(step, scale=0.2, window_size=window_size, seq_start=starts)


def test_lengths_and_starts_outside_the_cache_are_clamped(make_step, device):
    *tensors, _ = make_step([48] * 4)
    lengths, starts = torch.tensor([[2**40, -3, 48, 20], [-(2**40), 0, 2**33, -1]], device=device)
    check((*tensors, lengths), seq_start=starts, window_size=30)


@pytest.mark.parametrize("gate", [-math.inf, -1e8])
@pytest.mark.parametrize("position", [1, 343, 344, 345, 400, 599])
def test_a_closed_gate_cuts_off_the_past_exactly(make_step, gate, position):
    _, _, v, g, _ = step = make_step([600], 608, gates=(-0.001, 0))
    g[:, position] = gate
    out = check(step)
    v[:, :position] = 60000
    assert_same_bits(forgetting_attn_decode(*step, backend="triton"), out)


def test_positive_gates_favour_the_oldest_split(make_step):
    check(make_step([700], 704, gates=(-0.05, 0.1)))


def test_gates_are_not_summed_in_their_own_precision(make_step, backend):
    q, k, v, g, lengths = make_step([2048])
    v[0] = (torch.arange(2048, device=v.device) % 2)[:, None, None]
    out = forgetting_attn_decode(q * 0, k, v, torch.full_like(g, -0.5).bfloat16(), lengths, backend=backend)
    assert (out - 0.6225).abs().max() < 5e-4


def test_more_splits_than_one_step_combines(make_step, force_tiles):
    force_tiles(tuning.FLOAT32[64]._replace(programs=200, shortest_split=32))
    check(make_step([32 * 70 + 5], dtype=torch.float32, gates=(-0.001, 0)))


def test_more_requests_than_a_block_of_them(make_step):
    check(make_step([1, 3, *[0] * 124, 5, 290, 7, 280], 304, (1, 1)))


def test_a_long_request_among_short_ones_gets_most_of_the_programs(make_step, force_tiles, monkeypatch):
    force_tiles(tuning.PORTABLE[64]._replace(programs=16, shortest_split=256))
    monkeypatch.setattr(tuning, "MOST_WAVES", 1)
    allocated, allocator = [], internals.allocator

    def keeping(*layout):
        allocated.append(allocator(*layout)())
        return lambda buffer=allocated[-1]: buffer

    monkeypatch.setattr(internals, "allocator", keeping)
    check(make_step([3, 2560, 3, 3], heads=(1, 1)))
    _out, _partials, statistics = allocated
    assert statistics[:, 0].isfinite().sum() == 10  # Entries that no program wrote hold NaN.


def test_packed_caches_through_an_expanded_view(make_step, device):
    *caches, _ = make_step([400])[1:]
    cu_seqlens, q = torch.tensor([0, 290, 290, 400], device=device), make_step([1] * 3)[0]
    check((q, *(x.expand(3, *x.shape[1:]) for x in caches), cu_seqlens[1:]), seq_start=cu_seqlens[:-1])


def test_any_strides(make_step):
    *tensors, lengths = step = make_step([70, 33])
    scrambled = [testing.scrambled(x) for x in (*tensors, lengths.int())]
    check(scrambled)
    assert_same_bits(scrambled[:4], step[:4])


@pytest.mark.parametrize(("index", "axis"), [(1, 0), (2, 1), (3, 1)])
def test_offsets_beyond_32_bits(make_step, index, axis):
    *tensors, g, lengths = make_step([3, 2, 3])
    step = [*tensors, g.half(), lengths]
    step[index] = testing.spread_out(step[index], axis)
    check(step)


@pytest.mark.parametrize(("batch", "capacity", "heads"), [(0, 4, (2, 1)), (2, 0, (2, 1)), (2, 4, (0, 0))])
def test_empty_tensors(make_inputs, device, backend, batch, capacity, heads):
    lengths = torch.full((batch,), 4, device=device)
    out = forgetting_attn_decode(*make_inputs(batch, capacity, heads, queries=1), lengths, backend=backend)
    assert out.shape == (batch, 1, heads[0], 64) and not out.any()


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda q: q[0], ValueError, r"q must have shape \[B, Sq, HQ, K\]"),
        (3, lambda _: None, TypeError, "g_cache must be a tensor"),
        (1, lambda k: k.float(), TypeError, "k_cache must have dtype torch.float16"),
        (2, lambda v: v[:, 1:], ValueError, "v_cache must have shape"),
        (3, lambda g: g[..., :1], ValueError, "g_cache must have shape"),
        (4, lambda _: 5, TypeError, "cache_seqlens must be a tensor, got int"),
        (4, lambda lengths: lengths.float(), TypeError, "cache_seqlens must have dtype"),
        (4, lambda lengths: lengths[:1], ValueError, r"cache_seqlens must have shape \[B\] = \[2\]"),
    ],
)
def test_refusals(make_step, backend, index, change, error, message):
    step = list(make_step([5, 5]))
    step[index] = change(step[index])
    with pytest.raises(error, match=message):
        forgetting_attn_decode(*step, backend=backend)


def test_autocast_and_no_gradient(make_step, device, backend):
    *tensors, g, lengths = make_step([40, 9], 48)
    with torch.autocast(device.type, torch.float16):
        out = forgetting_attn_decode(*(x.float().requires_grad_() for x in tensors), g, lengths, backend=backend)
    assert not out.requires_grad
    assert_same_bits(out, forgetting_attn_decode(*tensors, g, lengths, backend=backend))


def test_compile_with_dynamic_shapes(make_step):
    compiled = testing.compiled(forgetting_attn_decode)
    for lengths, stance in (([48, 9, 20], "default"), ([7, 80, 1, 30, 2], "fail_on_recompile")):
        step = make_step(lengths, heads=(4, 2))
        step[0].requires_grad_()
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(*step, window_size=25), forgetting_attn_decode(*step, window_size=25))
    torch.library.opcheck(ops.DECODE.op, (*make_step([48, 48]), None, 0.1, None), test_utils="test_faketensor")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [([2**20], (2, 1), 64), ([16384, 9000, 1, 12345], (8, 2), 128), ([1] * 2048, (32, 32), 64)],
)
def test_full_size(make_step, lengths, heads, size):
    step = make_step(lengths, heads=heads, sizes=(size, size), dtype=torch.bfloat16, gates=(-1e-5, 0))
    out = check(step)
    for _ in range(10):
        assert_same_bits(forgetting_attn_decode(*step), out)


@pytest.mark.gpu
def test_float32_accuracy_does_not_fall_with_length(make_step):
    _, _, _, g, _ = step = make_step([2**20], dtype=torch.float32, gates=(-1e-5, 0))
    g[:, : 2**19, 0] = -30
    check(step)


@pytest.mark.gpu
def test_graph_replay_and_side_stream(make_step):
    step = make_step([4096, 4096])
    step[4].fill_(3)
    graph, out = testing.captured(partial(forgetting_attn_decode, *step))
    step[4][0] = 4000
    graph.replay()
    assert_same_bits(out, check(step))
    assert_same_bits(testing.on_side_stream(forgetting_attn_decode, *step), out)


@pytest.mark.gpu
def test_new_lengths_compile_few_variants(make_step, tmp_path):
    fresh = testing.vendored(forgetting_attn, tmp_path)
    with testing.recorded_compiles() as compiles:
        for capacity in range(1, 301):
            fresh.forgetting_attn_decode(*make_step([capacity, 1]))
    assert len(compiles) <= 5
