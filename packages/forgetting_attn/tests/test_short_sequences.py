"""Rows with so many packed sequences that the short ones share tiles."""

import itertools
import math
from functools import partial

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, pruned_share, reference
from forgetting_attn._attention import launch
from forgetting_attn._attention.kernels.blocks import LONG_SLOTS
from forgetting_attn._attention.ops import FORWARD, Options
from forgetting_attn._attention.workspace import BLOCK, LONGEST_SHORT, sums_and_plan_shapes
from forgetting_attn._common.recorder import Recorder
from kernel_shared.compile_only import GPUS
from kernel_shared.testing import assert_same_bits, compiled, output_and_grads

SHORT_KERNELS = {f"short_{name}_kernel" for name in ("forward", "backward_dq", "backward_dkdv")}
# Enough to crowd any row here.
EMPTY = [0] * 30
LENGTHS = {
    "single tokens": [1] * 70 + [2, 3] * 14,
    "eights": [8] * 33,
    "around a tile": [63, 64, 65, 1, 127, *EMPTY, 129, 5],
    "around the longest": [100, LONGEST_SHORT, LONGEST_SHORT + 1, *EMPTY, 2],
    "long among tiny": [3, 0, 5] * 6 + [300] + [0, 7, 1] * 6 + [257, 4],
    "long among empty": [*EMPTY, 300, *EMPTY],
    "only empty": EMPTY,
}


@pytest.fixture
def pack(device, make_inputs):
    """Inputs whose padding is NaN, and their boundaries."""

    def make(lengths, before=0, after=0, **shape):
        boundaries = list(itertools.accumulate(lengths, initial=before))
        inputs = make_inputs(keys=max(boundaries[-1] + after, 1), **shape)
        for tensor in inputs:
            tensor[:, :before] = tensor[:, boundaries[-1] :] = torch.nan
        return inputs, torch.tensor(boundaries, device=device)

    return make


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.usefixtures("kernels")
def test_lengths(pack, check, launched, lengths):
    inputs, cu_seqlens = pack(lengths, gates=(-0.3, 0))
    check(inputs, cu_seqlens=cu_seqlens, atol=1e-5)
    assert set(launched) >= SHORT_KERNELS


def test_nan_in_the_gradient_of_the_padding(pack):
    inputs, cu_seqlens = pack([10, 20, *EMPTY], 7, 10, heads=(1, 1))
    attend, grad = partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens), torch.randn_like(inputs[0])
    clean = output_and_grads(attend, inputs, grad)
    grad[:, :7] = grad[:, 37:] = torch.nan
    assert_same_bits(output_and_grads(attend, inputs, grad), clean)
    assert all(result.isfinite().all() for result in clean)


@pytest.mark.parametrize(("before", "after", "window"), [(5, 9, None), (200, 140, 7), (140, 200, 70), (0, 0, 1)])
def test_padding_and_windows(pack, check, before, after, window):
    inputs, cu_seqlens = pack([9, 150, *EMPTY, 1, 30], before, after, heads=(1, 1))
    every_other = cu_seqlens.int().repeat_interleave(2)[::2]
    for result in check(inputs, cu_seqlens=every_other, window_size=window, atol=1e-5):
        assert not result[:, :before].any() and not result[:, before + 190 :].any()


@pytest.mark.parametrize(
    ("dtype", "heads", "sizes"),
    [
        (torch.bfloat16, (6, 2), (24, 40)),
        (torch.bfloat16, (1, 1), (128, 72)),
        (torch.float16, (1, 1), (256, 256)),
        (torch.float32, (2, 2), (7, 16)),
    ],
)
def test_dtypes_and_heads(pack, check, dtype, heads, sizes):
    inputs, cu_seqlens = pack([5, 11] * 9, dtype=dtype, heads=heads, sizes=sizes)
    check(inputs, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("gates", [(-0.02, 0), (0, 0.05)])
def test_cuts_keep_float32_accuracy(pack, check, gates):
    inputs, cu_seqlens = pack([100, *EMPTY, 170], heads=(1, 1), sizes=(16, 16), dtype=torch.float32, gates=gates)
    inputs[3][:, 5:40] = inputs[3][:, 99:135] = inputs[3][:, 250] = -math.inf
    check(inputs, cu_seqlens=cu_seqlens)


def test_steadily_positive_gates(pack, check):
    inputs, cu_seqlens = pack([100, *EMPTY, 190], heads=(1, 1), dtype=torch.bfloat16, gates=(1, 1))
    check(inputs, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", range(5), ids=["q", "k", "v", "g", "grad_out"])
def test_a_value_that_is_not_finite_stays_in_its_sequence(pack, spoiled, value):
    inputs, cu_seqlens = pack([50, 9, 1, 60, 12, *EMPTY, 7, 20], heads=(1, 1), sizes=(16, 16))
    tensors = [*inputs, torch.randn_like(inputs[0])]
    attend = partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens)
    clean = output_and_grads(attend, inputs, tensors[4])
    tensors[spoiled][:, [52, 126, 130]] = value
    results = output_and_grads(attend, inputs, tensors[4])
    for others in (slice(50), slice(59, 120), slice(132, None)):
        assert_same_bits([x[:, others] for x in results], [x[:, others] for x in clean])
    assert not results[1][:, 50:59].isfinite().all() and not results[1][:, 120:132].isfinite().all()


@pytest.mark.usefixtures("kernels")
def test_decreasing_boundaries_still_cut_the_row_into_sequences(device, make_inputs):
    """So every row is written, and the workspace suffices."""
    inputs = make_inputs(keys=600, heads=(1, 1), gates=(-1, 0))
    cu_seqlens = torch.tensor([0, 590, 10, 2**40, -4, 257, 600, 3, 300, 290] * 3, device=device)
    results = output_and_grads(partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens), inputs, inputs[0])
    assert all(x.any() and x.isfinite().all() for x in results)


@pytest.mark.parametrize("empty", [[], EMPTY], ids=["with slots", "crowded"])
def test_pruned_share_counts_short_sequences(pack, empty):
    (q, k, _, g), cu_seqlens = pack([5, 150, *empty, 640, 128, 256], 3, 4, heads=(1, 1), gates=(-2, -1))
    g[:, 8 + 128] = -math.inf
    # The long sequence skips 6 of its 15 tiles, and the others have 1, 3, 1 and 3.
    for function in (partial(pruned_share, backend="triton"), reference.pruned_share):
        assert function(q, k, g, cu_seqlens=cu_seqlens).item() == pytest.approx(6 / 23)


def test_one_compiled_graph_serves_rows_crowded_or_not(pack):
    attend = compiled(parallel_forgetting_attn)
    for lengths, stance in (([9, 100, 31], "default"), ([5] * 30, "fail_on_recompile")):
        inputs, cu_seqlens = pack(lengths, heads=(6, 2), sizes=(16, 16))
        with torch.compiler.set_stance(stance):
            actual = output_and_grads(partial(attend, cu_seqlens=cu_seqlens), inputs, inputs[0])
        expected = output_and_grads(partial(parallel_forgetting_attn, cu_seqlens=cu_seqlens), inputs, inputs[0])
        assert_same_bits(actual, expected)


def record_training(tokens, sequences):
    """What both passes would allocate and launch on an H100. The host sees only the number of sequences."""
    recorder = Recorder(GPUS["sm90"])
    q, k, v, out, dq, dk, dv = (recorder.empty((1, tokens, 4, 64), torch.bfloat16) for _ in range(7))
    g, dg = (recorder.empty((1, tokens, 4), torch.float32) for _ in range(2))
    cu_seqlens, options = recorder.empty((sequences + 1,), torch.int32), Options(0.125, None, 2**-24)
    recorder.buffers.clear()
    sums, plan = map(recorder.empty, sums_and_plan_shapes(q, k, cu_seqlens, None), (torch.float32, torch.int32))
    schedule = launch.forward(recorder, q, k, v, g, cu_seqlens, None, out, sums, plan, options)
    launch.backward(recorder, out, q, k, v, g, out, sums, plan, schedule, dq, dk, dv, dg, options)
    return sum(x.nbytes for x in recorder.buffers), {step.kernel.fn.__name__ for step in recorder.launches}


@pytest.mark.parametrize("sequences", [256, 265, 266, 512, 1024, 8192, 65536, 10**6])
def test_the_workspace_is_bounded_by_the_tokens(sequences):
    assert record_training(65536, sequences)[0] < 1.3 * record_training(65536, 128)[0]


def test_long_sequences_launch_nothing_for_short_ones():
    assert record_training(65536, 256)[1] == record_training(65536, 1)[1] < record_training(65536, 512)[1]


def test_the_slots_suffice_for_the_worst_lengths():
    for length in range(LONGEST_SHORT + 1, 1000):
        assert math.ceil(length / BLOCK) * BLOCK <= 1.5 * length


def test_only_long_sequences_take_slots(pack):
    inputs, cu_seqlens = pack([4] * 20 + [257] + [4] * 20, heads=(1, 1), sizes=(16, 16))
    _, _, plan = FORWARD.op(*inputs, cu_seqlens, None, 0.25, None, 0.0)
    assert plan[0, 0, LONG_SLOTS.value] == 3
    assert plan[0, :3, :3].tolist() == [[80, 257, number] for number in range(3)]
