"""Calls with few jobs, whose keys or heads are split among several programs."""

import inspect
import math
from functools import partial

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn
from forgetting_attn._attention import launch, launch_splits
from forgetting_attn._attention.ops import Options
from forgetting_attn._attention.workspace import sums_and_plan_shapes
from forgetting_attn._common.recorder import Recorder
from kernel_shared.compile_only import GPUS
from kernel_shared.testing import assert_same_bits, forget_prepared_calls, output_and_grads, recorded_preparations

ATTENTION_KERNELS = ("forward_kernel", "backward_dq_kernel", "backward_dkdv_kernel")


def recorded_splits(*recorders):
    """Those of the forward pass, of dq, and of dk and dv."""
    found = {
        step.kernel.fn.__name__.removesuffix("_sm90"): step.arguments[step.kernel.arg_names.index("splits")]
        for recorder in recorders
        for step in recorder.launches
        if "splits" in step.kernel.arg_names
    }
    return tuple(found[name] for name in ATTENTION_KERNELS)


@pytest.fixture
def check_split(check, monkeypatch):
    """`check`, with as many splits as a far larger call would get."""

    def compare(inputs, splits, **options):
        monkeypatch.setattr(launch_splits, "count_splits", lambda *_: splits)
        forget_prepared_calls()
        with recorded_preparations() as recorders:
            results = check(inputs, **options)
        assert recorded_splits(*recorders) == (splits, splits, min(splits, inputs[0].shape[2] // inputs[1].shape[2]))
        return results

    return compare


@pytest.mark.parametrize(("heads", "splits"), [((4, 2), 2), ((5, 1), 3)])
@pytest.mark.usefixtures("kernels")
def test_a_groups_heads(make_inputs, check_split, heads, splits):
    check_split(make_inputs(2, 140, heads, queries=20), splits)


@pytest.mark.parametrize(
    ("queries", "keys", "splits", "window"),
    [(24, 900, 3, None), (128, 640, 2, None), (24, 500, 17, None), (400, 400, 2, None), (140, 800, 4, 450)],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("kernels")
def test_keys(make_inputs, check_split, queries, keys, splits, window, dtype):
    inputs = make_inputs(1, keys, (1, 1), dtype=dtype, queries=queries, gates=(-0.01, 0))
    check_split(inputs, splits, window_size=window)


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.bfloat16, (128, 72)), (torch.float16, (40, 128))])
@pytest.mark.usefixtures("kernels")
def test_splits_that_end_inside_a_block(make_inputs, check_split, dtype, sizes):
    check_split(make_inputs(1, 660, (2, 1), sizes, dtype, queries=9, gates=(-0.01, 0)), 4)


def test_float32_accuracy(make_inputs, check_split):
    q, k, v, g = make_inputs(1, 660, (2, 1), (16, 24), torch.float32, queries=40, gates=(-0.01, 0))
    g[:, 70, 0] = -math.inf
    check_split((q, k, v, g), 3)


@pytest.mark.usefixtures("kernels")
def test_cuts_and_pruning(make_inputs, check_split):
    q, k, v, g = make_inputs(1, 800, (3, 1), dtype=torch.bfloat16, queries=30, gates=(-0.01, 0))
    g[:, 300, 0] = -math.inf
    g[..., 1] *= 40
    check_split((q, k, v, g), 3)


@pytest.mark.usefixtures("kernels")
def test_the_row_sums_of_all_splits_correct_the_gates_gradient(make_inputs, check_split):
    """The first keys take all the weight, and are not in the first split."""
    check_split(make_inputs(keys=400, heads=(1, 1), dtype=torch.bfloat16, gates=(1, 1)), 2)


@pytest.mark.usefixtures("kernels")
def test_left_padding(device, make_inputs, check_split):
    starts = [5, 380]
    inputs = make_inputs(2, 400, queries=40)
    for tensor in inputs:
        for row, start in zip(tensor, starts, strict=True):
            row[: max(0, start - (400 - len(row)))] = torch.nan
    check_split(inputs, 2, seq_start=torch.tensor(starts, device=device))


@pytest.mark.parametrize("empty", [0, 30], ids=["with slots", "crowded"])
@pytest.mark.usefixtures("kernels")
def test_packed(device, make_inputs, check_split, empty):
    inputs = make_inputs(keys=330)
    for tensor in inputs:
        tensor[:, :3] = tensor[:, 320:] = torch.nan
    check_split(inputs, 2, cu_seqlens=torch.tensor([3, 20, 310, *[310] * empty, 320], device=device))


def record_on_an_h100(queries, keys, heads, batch=1, sequences=None, window=None):
    recorder = Recorder(GPUS["sm90"])
    q = recorder.empty((batch, queries, heads[0], 128), torch.bfloat16)
    k, g = recorder.empty((batch, keys, heads[1], 128), q.dtype), recorder.empty((batch, keys, heads[0]), q.dtype)
    cu_seqlens = None if sequences is None else recorder.empty((sequences + 1,), torch.int32)
    sums, plan = map(recorder.empty, sums_and_plan_shapes(q, k, cu_seqlens, None), (torch.float32, torch.int32))
    options = Options(0.1, window)
    schedule = launch.forward(recorder, q, k, k, g, cu_seqlens, None, q, sums, plan, options)
    launch.backward(recorder, q, q, k, k, g, q, sums, plan, schedule, q, k, k, g, options)
    return recorder


def splits_on_an_h100(*shape, **options):
    return recorded_splits(record_on_an_h100(*shape, **options))


def test_calls_with_few_jobs_are_split():
    forward, dq, dkdv = splits_on_an_h100(4096, 4096, (32, 1))
    assert forward == dq == 1 and dkdv >= 4
    for queries in (24, 128):
        forward, dq, dkdv = splits_on_an_h100(queries, 32768, (8, 8))
        assert forward >= 8 and dq >= 8 and dkdv == 1


def test_calls_with_many_jobs_or_short_ones_are_not():
    assert splits_on_an_h100(8192, 8192, (32, 8), batch=2) == (1, 1, 1)
    assert splits_on_an_h100(24, 32768, (8, 8), window=256) == (1, 1, 1)
    assert splits_on_an_h100(4096, 4096, (2, 2), sequences=8) == (1, 1, 1) != splits_on_an_h100(4096, 4096, (2, 2))


@pytest.mark.parametrize("queries", [24, 256])
def test_a_kernel_that_starts_early_waits_for_the_earlier_ones(monkeypatch, queries):
    """The interpreter could not show the race."""
    monkeypatch.setattr("forgetting_attn._common.attention.early_start._COMPILED", True)
    early = [x.kernel.fn for x in record_on_an_h100(queries, 8192, (4, 1)).launches if x.options.get("launch_pdl")]
    assert len(early) >= 6
    assert [x.__name__ for x in early if "await_earlier_kernels()" not in inspect.getsource(x)] == []


@pytest.mark.gpu
@pytest.mark.reruns
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(1024, 1024, (16, 1)), (24, 32768, (2, 2)), (256, 8192, (4, 1))]
)
@pytest.mark.usefixtures("kernels")
def test_full_size(make_inputs, check, queries, keys, heads):
    inputs = make_inputs(1, keys, heads, (128, 128), torch.bfloat16, queries, (-0.001, 0))
    with recorded_preparations() as recorders:
        check(inputs)
    assert max(recorded_splits(*recorders)) > 1
    step = partial(output_and_grads, parallel_forgetting_attn, inputs, inputs[0])
    assert_same_bits(step(), step())
