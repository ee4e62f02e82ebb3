"""Which keys a query sees: windows, fewer queries than keys, left padding and packed sequences."""

import itertools

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, reference
from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads


@pytest.mark.parametrize("window", [1, 7, 64, 128, 129, 200, 2**40])
@pytest.mark.usefixtures("kernels")
def test_windows(make_inputs, check, window):
    check(make_inputs(keys=330, heads=(1, 1)), window_size=window, atol=1e-5)


def test_a_window_of_one_gives_the_gates_no_gradient(make_inputs, check):
    *_, dg = check(make_inputs(keys=150, heads=(1, 1), dtype=torch.float32), window_size=1, atol=1e-5)
    assert not dg.any()


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(1, 300, None), (70, 400, None), (128, 384, None), (200, 530, None), (140, 600, 300), (5, 300, 20)],
)
@pytest.mark.usefixtures("kernels")
def test_fewer_queries_than_keys(make_inputs, check, queries, keys, window):
    check(make_inputs(keys=keys, queries=queries), window_size=window)


def test_keys_past_the_end_stay_out_of_the_softmax(make_inputs, backend):
    q, k, v, g = make_inputs(keys=5, queries=1)
    assert parallel_forgetting_attn(q, k * 0, v * 0 + 1, g * 0, backend=backend).unique().tolist() == [1]


@pytest.mark.parametrize(("queries", "window"), [(270, None), (100, 150)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.usefixtures("kernels")
def test_left_padding(device, make_inputs, check, queries, window, dtype):
    starts = [0, 5, 200, 270]
    inputs = make_inputs(4, 270, (1, 1), queries=queries)
    for tensor in inputs:
        for row, start in zip(tensor, starts, strict=True):
            row[: max(0, start - (270 - len(row)))] = torch.nan
    out, *_ = check(inputs, seq_start=torch.tensor(starts, device=device, dtype=dtype), window_size=window)
    q, k, v, g = (x[2:3, -70:].double() for x in inputs)
    assert_close(out[2:3, -70:], reference.parallel_forgetting_attn(q, k, v, g))
    assert not out[3].any()


@pytest.mark.parametrize(
    ("boundaries", "window"),
    [
        ([0, 1, 1, 128, 130, 130, 400], None),
        ([7, 300, 333], 140),
        ([0, 0], None),
        ([0], None),
        (list(range(0, 60, 5)), None),
    ],
)
@pytest.mark.usefixtures("kernels")
def test_packed(device, make_inputs, check, boundaries, window):
    inputs = make_inputs(keys=400)
    for tensor in inputs:
        tensor[:, : boundaries[0]] = tensor[:, boundaries[-1] :] = torch.nan
    every_other = torch.tensor(boundaries, device=device, dtype=torch.int32).repeat_interleave(2)[::2]
    out, *_ = check(inputs, cu_seqlens=every_other, window_size=window)
    for start, stop in itertools.pairwise(boundaries):
        alone = reference.parallel_forgetting_attn(*(x[:, start:stop].double() for x in inputs), window_size=window)
        assert_close(out[:, start:stop], alone)


def test_rows_past_the_last_boundary_are_zero(device, make_inputs, backend):
    inputs = make_inputs(keys=16)
    options = {"cu_seqlens": torch.tensor([0, 5, 13], device=device), "backend": backend}
    for result in output_and_grads(lambda *x: parallel_forgetting_attn(*x, **options), inputs, inputs[0]):
        assert result[:, :13].any() and not result[:, 13:].any()


@pytest.mark.usefixtures("kernels")
def test_nan_in_one_sequence_stays_there(device, make_inputs):
    inputs = make_inputs(keys=300, heads=(1, 1))
    cu_seqlens = torch.tensor([0, 150, 170, 300], device=device)

    def outer_sequences():
        results = output_and_grads(lambda *x: parallel_forgetting_attn(*x, cu_seqlens=cu_seqlens), inputs, inputs[0])
        return [(x[:, :150], x[:, 170:]) for x in results]

    clean = outer_sequences()
    for tensor in inputs:
        tensor[:, 150:170] = torch.nan
    assert_same_bits(outer_sequences(), clean)


def test_boundaries_out_of_range_are_clamped(device, make_inputs):
    inputs = make_inputs(2, 40)

    def run(rows, **options):
        options = {name: torch.tensor(value, device=device) for name, value in options.items()}
        return parallel_forgetting_attn(*(x[:rows] for x in inputs), **options)

    assert_same_bits(run(1, cu_seqlens=[-(2**40), 9, 2**40]), run(1, cu_seqlens=[0, 9, 40]))
    assert_same_bits(run(2, seq_start=[-5, 2**32]), run(2, seq_start=[0, 40]))


@pytest.mark.usefixtures("kernels")
def test_decreasing_boundaries_touch_nothing_outside_their_tensors(device, make_inputs, monkeypatch):
    padded = make_inputs(keys=900, heads=(1, 1), gates=(-1, 0))
    for tensor in padded:
        tensor[:, :300] = tensor[:, 600:] = torch.nan
    inputs = [x[:, 300:600] for x in padded]
    guards = []

    def guarded(like, device):
        # Zeros, since some rows may stay unwritten.
        buffer = torch.zeros(like.numel() + 2 * 65536, dtype=like.dtype, device=device)
        guards.extend((buffer[:65536].fill_(7), buffer[-65536:].fill_(7)))
        return lambda: buffer[65536:-65536].view(like.shape).detach()

    monkeypatch.setattr("forgetting_attn._common.internals.allocator", guarded)
    cu_seqlens = torch.tensor([0, 290, 10, 9000, -4, 300], device=device)
    out, *_ = output_and_grads(lambda *x: parallel_forgetting_attn(*x, cu_seqlens=cu_seqlens), inputs, inputs[0])
    assert out.any() and out.isfinite().all()
    assert len(guards) >= 16 and all((guard == 7).all() for guard in guards)
