"""Outputs and gradients over shapes, dtypes and layouts."""

import itertools
from functools import partial

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, reference
from forgetting_attn._attention import tuning
from forgetting_attn._common.attention import tables
from kernel_shared import assert_close
from kernel_shared.testing import (
    assert_same_bits,
    output_and_grads,
    peak_bytes,
    prefer_family,
    runs_hopper_kernels,
    scrambled,
    spread_out,
)

gpu = pytest.mark.gpu
REQUIRED_RMS = [0.004, 0.005, 0.005, 0.005, 0.005]


def test_the_reference_follows_the_formula(make_inputs):
    q, k, v, g = make_inputs(2, 9, (4, 2), (3, 5), torch.float64, queries=6, gates=(-1, 0.5))
    actual = reference.parallel_forgetting_attn(q, k, v, g.double(), 0.7, window_size=4)
    for batch, row, head in itertools.product(range(2), range(6), range(4)):
        i = row + 3
        seen = range(i - 3, i + 1)
        logits = [
            0.7 * q[batch, row, head] @ k[batch, j, head // 2] + g[batch, j + 1 : i + 1, head].double().sum()
            for j in seen
        ]
        assert_close(actual[batch, row, head], torch.stack(logits).softmax(0) @ v[batch, i - 3 : i + 1, head // 2])


def on_each_family(*values, size, marks=()):
    """TMA needs heads that start at multiples of 16 bytes."""
    families = ("portable", "pipelined") if size % 8 == 0 else ("portable",)
    return [pytest.param(family, *values, size, marks=marks) for family in families]


@pytest.mark.parametrize(
    ("kernels", "batch", "tokens", "k_heads", "q_heads", "scale", "size"),
    [
        *on_each_family(1, 63, 1, 1, 1.0, size=64),
        *on_each_family(3, 111, 2, 2, 1.0, size=100),
        *on_each_family(3, 1024, 2, 8, 0.1, size=60, marks=gpu),
        *on_each_family(3, 1024, 2, 8, 0.1, size=128, marks=gpu),
        *on_each_family(4, 2048, 2, 8, 0.1, size=64, marks=gpu),
    ],
    indirect=["kernels"],
)
def test_required_accuracy(kernels, make_inputs, check, batch, tokens, k_heads, q_heads, size, scale):
    q, k, v, g = make_inputs(batch, tokens, (q_heads, k_heads), (size, size), gates=(-0.1, -0.01))
    check((q, k, v, g.half()), REQUIRED_RMS, scale=scale)


@pytest.mark.parametrize(
    ("kernels", "k_heads", "q_heads", "boundaries", "size"),
    [
        *on_each_family(2, 2, [0, 15], size=64),
        *on_each_family(2, 8, [0, 256, 500, 1000], size=64, marks=gpu),
        *on_each_family(2, 2, [0, 15, 100, 300, 1200, 2000], size=100, marks=gpu),
    ],
    indirect=["kernels"],
)
def test_required_accuracy_when_packed(kernels, device, make_inputs, check, k_heads, q_heads, size, boundaries):
    q, k, v, g = make_inputs(1, boundaries[-1], (q_heads, k_heads), (size, size), gates=(-0.1, -0.01))
    check((q, k, v, g.half()), REQUIRED_RMS, cu_seqlens=torch.tensor(boundaries, device=device))


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float16, (1, 3)), (torch.bfloat16, (72, 32)), (torch.float16, (32, 256)), (torch.float32, (24, 40))],
)
def test_head_sizes(make_inputs, check, dtype, sizes):
    check(make_inputs(2, 140, (1, 1), sizes, dtype))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("sizes", [(40, 128), (96, 64)])
def test_head_sizes_that_tma_can_take(make_inputs, check, sizes):
    check(make_inputs(1, 270, (1, 1), sizes, torch.bfloat16))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1])
@pytest.mark.usefixtures("kernels")
def test_scales(make_inputs, check, scale):
    check(make_inputs(keys=140, dtype=torch.bfloat16), scale=scale)


@gpu
@pytest.mark.parametrize(("heads", "size"), [((2, 2), 64), ((2, 2), 128), ((4, 1), 128)])
@pytest.mark.parametrize("gates", [(-0.001, 0), (-0.1, -0.01)])
@pytest.mark.usefixtures("kernels")
def test_full_size(make_inputs, check, heads, size, gates):
    check(make_inputs(1, 4099, heads, (size, size), torch.bfloat16, gates=gates))


TABLES = {
    "pipelined": (tables.PIPELINED_FORWARD, tables.PIPELINED_BACKWARD_DQ, tables.PIPELINED_BACKWARD_DKDV),
    "short jobs": (tables.SHORT_JOB_FORWARD, tables.SHORT_JOB_BACKWARD_DQ, tables.SHORT_JOB_BACKWARD_DKDV),
    "hopper": (tuning.HOPPER_FORWARD, tuning.HOPPER_BACKWARD_DQ, tuning.HOPPER_BACKWARD_DKDV),
    "hopper, float32": (
        tables.HOPPER_FLOAT32_FORWARD,
        tables.HOPPER_FLOAT32_BACKWARD_DQ,
        tables.HOPPER_FLOAT32_BACKWARD_DKDV,
    ),
    "portable": (tables.PORTABLE_FORWARD, tables.PORTABLE, tables.PORTABLE),
    "float32": (tables.FLOAT32,) * 3,
}
ROWS = {(*(table[width] for table in each), width): (name, width) for name, each in TABLES.items() for width in each[0]}


@pytest.mark.usefixtures("nothing_is_brief")
@pytest.mark.parametrize(("name", "width"), ROWS.values())
def test_every_tile_row(device, make_inputs, check, monkeypatch, launched, name, width):
    pipelined = name in ("pipelined", "short jobs")
    if "hopper" in name and not runs_hopper_kernels(device):
        pytest.skip("these rows need Hopper's shared memory")
    if pipelined:
        prefer_family("pipelined", tuning, device, monkeypatch)
    for selector, table in zip(("forward", "backward_dq", "backward_dkdv"), TABLES[name], strict=True):
        monkeypatch.setattr(tuning, f"select_{selector}", lambda *_, table=table: table[width])
    dtype, keys = (torch.float32, 150) if "float32" in name else (torch.bfloat16, 400)
    check(make_inputs(1, keys, (1, 1), (width, 128 if width == 192 else width), dtype), window_size=330)
    assert launched.count("forward_kernel_sm90") == 2 * pipelined
    assert ("backward_dkdv_kernel_sm90" in launched) == pipelined


@pytest.mark.usefixtures("kernels", "nothing_is_brief")
@pytest.mark.parametrize("kernels", ["pipelined"], indirect=True)
@pytest.mark.parametrize("layout", [torch.clone, scrambled])
def test_a_large_call_copies_what_tma_cannot_take(make_inputs, check, layout):
    check([layout(x) for x in make_inputs(1, 140, sizes=(100, 36))])


def test_any_strides(make_inputs, check):
    check([scrambled(x) for x in make_inputs(2, 140, sizes=(16, 16))])


@pytest.mark.usefixtures("kernels")
@pytest.mark.quick
def test_views_of_a_fused_projection_and_transposed_heads(device, make_inputs, check):
    q, k, v = torch.randn(1, 270, 4, 64, device=device).half().split([2, 1, 1], 2)
    g = make_inputs(keys=270)[3]
    check((q, k, v, g))
    check([x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, g)])


def test_expanded_heads(make_inputs, check):
    q, k, v, g = make_inputs(keys=270)
    check((q, k.expand_as(q), v.expand_as(q), g))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.usefixtures("kernels")
def test_offsets_beyond_int32(make_inputs, axis):
    """q, k, v and g take turns, and the incoming gradient shares q's memory."""
    inputs = [x.half() for x in make_inputs(*[(3, 3, (1, 1)), (1, 129, (1, 1)), (1, 3, (3, 3))][axis])]
    expected = output_and_grads(parallel_forgetting_attn, inputs, inputs[0])
    for index, near in enumerate(inputs):
        far = [*inputs[:index], spread_out(near, axis, 2**31 // (near.shape[axis] - 1)), *inputs[index + 1 :]]
        assert_same_bits(output_and_grads(parallel_forgetting_attn, far, far[0]), expected)
        del far


@gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("queries", "keys", "heads"), [(256, 256, (32, 1)), (32, 2048, (4, 4))], ids=["q", "k and v"])
def test_more_than_2_31_elements(device, queries, keys, heads):
    """The last batch row lies wholly beyond 2^31 elements, in the inputs named and in the results of their shape."""
    shapes = (queries, heads[0]), (keys, heads[1])
    q, k = (torch.randn(2049, *shape, 128, device=device, dtype=torch.bfloat16) for shape in shapes)
    g = torch.rand(2049, keys, heads[0], device=device) / -1000
    assert max(q[:-1].numel(), k[:-1].numel()) == 2**31
    actual = [x[[0, -1]] for x in output_and_grads(partial(parallel_forgetting_attn, scale=0.02), (q, k, k, g), q)]
    q, k, g = (x[[0, -1]].double() for x in (q, k, g))
    expected = output_and_grads(partial(reference.parallel_forgetting_attn, scale=0.02), (q, k, k, g), q)
    for name, got, wanted in zip(("out", "dq", "dk", "dv", "dg"), actual, expected, strict=True):
        assert_close(got, wanted, rms=2**-7, name=name)


@gpu
@pytest.mark.usefixtures("kernels")
def test_batch_times_heads_above_65535(make_inputs, check):
    check(make_inputs(2048, 1, (32, 32)), atol=1e-5)


@pytest.mark.parametrize("shape", [{"batch": 0}, {"keys": 0}, {"queries": 0}, {"heads": (0, 0)}, {"heads": (0, 2)}])
def test_empty(make_inputs, check, shape):
    check(make_inputs(**shape))


@pytest.mark.usefixtures("kernels")
@pytest.mark.reruns
@pytest.mark.quick
def test_inputs_are_unchanged_and_results_repeat(device, make_inputs):
    inputs = make_inputs(keys=2000 if device.type == "cuda" else 130, gates=(-0.2, 0))
    grad = torch.randn_like(inputs[0])
    before = [x.clone() for x in (*inputs, grad)]
    first = output_and_grads(parallel_forgetting_attn, inputs, grad)
    for _ in range(20 if device.type == "cuda" else 1):
        assert_same_bits(output_and_grads(parallel_forgetting_attn, inputs, grad), first)
    assert_same_bits([*inputs, grad], before)


def test_expanded_incoming_gradient(make_inputs):
    inputs = make_inputs(keys=20)
    ones = inputs[0].new_ones(()).expand_as(inputs[0])
    assert_same_bits(*(output_and_grads(parallel_forgetting_attn, inputs, grad) for grad in (ones, ones.contiguous())))


@gpu
def test_memory_is_linear_in_the_length(make_inputs):
    def peak(tokens):
        inputs = make_inputs(1, tokens, (2, 2), dtype=torch.bfloat16, gates=(-0.001, 0))
        return peak_bytes(lambda: output_and_grads(parallel_forgetting_attn, inputs, inputs[0]))

    assert peak(81920) <= 10.5 * peak(8192)
