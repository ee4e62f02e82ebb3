"""Calls with too few jobs to fill the GPU."""

import itertools

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.compile_only import GPUS
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn import padded_attention, reference
from padded_attn._attention import launch, tuning
from padded_attn._attention.inputs import Options
from padded_attn._common.recorder import Recorder


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("splits", "sizes", "causal", "listed"),
    [(2, (64, 64), True, False), (7, (64, 64), False, True), (3, (72, 24), True, True), (6, (256, 256), True, False)],
)
def test_every_kernel_split(
    make_inputs, make_mask, check, force_splits, monkeypatch, launched, splits, sizes, causal, listed
):
    """Some splits get only masked tiles, some only whole ones, and some none."""
    force_splits(splits)
    monkeypatch.setattr(tuning, "LONGEST_UNLISTED", 0 if listed else 400)
    key_mask, query_mask = make_mask(330, [(70, 320)]), make_mask(150, [(0, 140)])
    check(make_inputs(1, 330, (3, 1), sizes, torch.bfloat16, 150), key_mask, query_mask=query_mask, causal=causal)
    assert launched.count("combine_kernel") == 1 and launched.count("sum_splits_kernel") == 2


@pytest.mark.usefixtures("kernels")
def test_a_batch_of_several_key_heads_split(make_inputs, make_mask, check, force_splits):
    force_splits(4)
    mask = make_mask(130, [(0, 130)], [(3, 70)])
    check(make_inputs(2, 130, (4, 2)), mask, query_mask=mask)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("queries", "heads", "splits"), [(1, (6, 2), 3), (1, (1, 1), 70), (5, (2, 1), 3)])
def test_few_queries_with_the_keys_split(make_inputs, make_mask, force_splits, queries, heads, splits):
    force_splits(splits)
    inputs = make_inputs(4, 800, heads, queries=queries)
    mask = make_mask(800, [(70, 300), (330, 800)], [(798, 800)], [], [(0, 800)])
    options = {"query_mask": make_mask(queries, *[[(0, 5)]] * 3, []), "causal": True, "return_lse": True}
    expected = reference.padded_attention(*(x.double() for x in inputs), mask, **options)
    inputs[0][3] = inputs[1][~mask] = inputs[2][~mask] = torch.nan
    for got, wanted in zip(padded_attention(*inputs, mask, **options), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(("queries", "heads"), [(1, (71, 1)), (11, (14, 2)), (30, (5, 1))])
def test_a_tile_packs_any_group(make_inputs, make_mask, check, queries, heads):
    query_mask = make_mask(queries, [(0, 3), (5, queries)])
    check(make_inputs(1, 80, heads, (16, 16), queries=queries), query_mask=query_mask, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(24, 9000, (32, 8)), (64, 20000, (2, 2)), (1500, 1500, (16, 1)), (9000, 77, (2, 2))]
)
def test_shapes_that_are_split_unasked(make_inputs, check, launched, queries, keys, heads):
    inputs = make_inputs(1, keys, heads, (128, 128), torch.bfloat16, queries)
    check(inputs, causal=queries <= keys)
    assert "sum_splits_kernel" in launched
    assert_same_bits(*[output_and_grads(padded_attention, inputs, inputs[0]) for _ in range(2)])


def record_training(batch, queries, keys, heads, key_heads, size, causal):
    """The steps of both passes on an H100."""
    recorder = Recorder(GPUS["sm90"], for_autograd=True)
    q, out = (recorder.empty((batch, queries, heads, size), torch.bfloat16) for _ in range(2))
    k, lse = recorder.empty((batch, keys, key_heads, size), torch.bfloat16), recorder.empty(q.shape[:3], torch.float32)
    workspace = launch.forward(recorder, q, k, k, None, None, out, lse, Options(causal, 0.1))
    launch.backward(recorder, q, k, k, None, None, out, lse, out, None, workspace, q, k, k, Options(causal, 0.1))
    return recorder


def test_any_long_call_fills_the_gpu_with_bounded_scratch_memory():
    lengths = [(n, 131072) for n in (1, 16, 17, 64, 129, 1000)] + [(131072, 77), (16384, 16384)]
    for (queries, keys), (heads, key_heads) in itertools.product(lengths, [(1, 1), (16, 1), (32, 1), (71, 1), (32, 8)]):
        recorder = record_training(1, queries, keys, heads, key_heads, 128, causal=False)
        for step in recorder.launches:
            if step.kernel.fn.__name__.startswith(("forward", "backward")):
                assert step.grid[0] >= 0.75 * 132, (queries, keys, heads, step.kernel.fn.__name__)
        entries = [step.arguments[0] for step in recorder.launches if step.kernel.fn.__name__ == "sum_splits_kernel"]
        assert all(each.nbytes <= 70e6 for each in entries)


@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(1, 2, 2), (2, 16, 8), (8, 12, 12), (64, 28, 4)])
@pytest.mark.parametrize(("size", "causal"), [(64, False), (64, True), (128, True)])
def test_a_first_call_expects_the_kernels_of_every_length(monkeypatch, batch, heads, key_heads, size, causal):
    def variants(recorder):
        return {
            (
                x.kernel.fn.__name__,
                x.options.get("num_warps"),
                *[each for each in x.arguments if hasattr(each, "precision")],
            )
            for x in recorder.launches
        }

    monkeypatch.setattr(Recorder, "expect", lambda self, launcher: self.expected.append(launcher))
    expected = Recorder(GPUS["sm90"], for_autograd=True)
    record_training(batch, 500, 500, heads, key_heads, size, causal).expected[0](expected)
    for length in {round(1.15**power) for power in range(75)}:
        assert variants(record_training(batch, length, length, heads, key_heads, size, causal)) <= variants(expected), (
            length
        )
