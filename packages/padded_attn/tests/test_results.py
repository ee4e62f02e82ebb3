"""Outputs and gradients over shapes, dtypes and layouts."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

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
from padded_attn import padded_attention, reference
from padded_attn._attention import tuning
from padded_attn._common.attention import tables

gpu = pytest.mark.gpu


def test_the_reference_equals_attention_over_the_real_tokens_alone(make_inputs, make_mask):
    q, k, v = make_inputs(1, 12, (4, 2), (3, 5), torch.float64)
    mask = make_mask(12, [(1, 4), (7, 11)])
    out = reference.padded_attention(q, k, v, mask, query_mask=mask, causal=True, scale=0.7)
    real = [x[mask].transpose(0, 1) for x in (q, k, v)]
    expected = scaled_dot_product_attention(*real, is_causal=True, scale=0.7, enable_gqa=True)
    assert_close(out[mask], expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float16, (1, 3)), (torch.bfloat16, (72, 32)), (torch.float16, (32, 256)), (torch.float32, (24, 40))],
)
def test_head_sizes(make_inputs, make_mask, check, dtype, sizes):
    check(make_inputs(1, 140, (1, 1), sizes, dtype), make_mask(140, [(0, 70), (90, 140)]))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("sizes", [(72, 72), (40, 128), (96, 24), (8, 160), (184, 112)])
def test_head_sizes_that_tma_can_take(make_inputs, make_mask, check, sizes):
    check(make_inputs(1, 270, (1, 1), sizes, torch.bfloat16), make_mask(270, [(0, 130), (200, 270)]))


@pytest.mark.usefixtures("nothing_is_brief")
@pytest.mark.parametrize("scale", [0.0, -0.2, 1])
def test_scales(kernels, make_inputs, check, scale):
    check(make_inputs(keys=270, heads=(1, 1), dtype=torch.bfloat16), scale=scale)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("uses_output", [False, True])
def test_log_sum_exp_and_its_gradient(make_inputs, make_mask, uses_output):
    inputs, key_mask, query_mask = make_inputs(keys=270), make_mask(270, [(9, 260)]), make_mask(270, [(0, 200)])

    def results(attend, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out, lse = attend(*leaves, key_mask, query_mask=query_mask, causal=True, return_lse=True)
        loss = lse[:, 9:200].sin().sum() + (out.sum() if uses_output else 0)
        return lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    actual = results(padded_attention, inputs)
    assert actual[0].dtype == torch.float32 and actual[0][:, :9].isneginf().all()
    for got, wanted in zip(actual, results(reference.padded_attention, [x.double() for x in inputs]), strict=True):
        assert_close(got, wanted)


@gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("heads", "size"), [((3, 3), 64), ((4, 1), 128)])
@pytest.mark.parametrize("causal", [False, True])
def test_full_size(make_inputs, make_mask, check, heads, size, causal):
    mask = make_mask(4608, [(0, 77), (512, 4608)], [(0, 3000)])
    check(make_inputs(2, 4608, heads, (size, size), torch.bfloat16), mask, query_mask=mask, causal=causal)


TABLES = {
    "pipelined": (tables.PIPELINED_FORWARD, tables.PIPELINED_BACKWARD_DQ, tables.PIPELINED_BACKWARD_DKDV),
    "short jobs": (tables.SHORT_JOB_FORWARD, tables.SHORT_JOB_BACKWARD_DQ, tables.SHORT_JOB_BACKWARD_DKDV),
    "hopper": (tuning.HOPPER_FORWARD, tuning.HOPPER_BACKWARD_DQ, tuning.HOPPER_BACKWARD_DKDV),
    "hopper, small": (tuning.HOPPER_SMALL, tables.PORTABLE, tables.PORTABLE),
    "hopper, float32": (
        tables.HOPPER_FLOAT32_FORWARD,
        tables.HOPPER_FLOAT32_BACKWARD_DQ,
        tables.HOPPER_FLOAT32_BACKWARD_DKDV,
    ),
    "one key tile": ({128: tuning.ONE_KEY_TILE}, tables.PORTABLE, tables.PORTABLE),
    "few rows": (tuning.FEW_ROWS, tables.PORTABLE, tables.PORTABLE),
    "portable": (tables.PORTABLE,) * 3,
    "portable, large": (tables.PORTABLE_FORWARD, tables.PORTABLE, tables.PORTABLE),
    "float32": (tables.FLOAT32,) * 3,
}
ROWS = {(*(table[width] for table in each), width): (name, width) for name, each in TABLES.items() for width in each[0]}


@pytest.mark.usefixtures("nothing_is_brief")
@pytest.mark.parametrize(("name", "width"), ROWS.values())
def test_every_tile_row(device, make_inputs, make_mask, check, monkeypatch, launched, name, width):
    pipelined = name in ("pipelined", "short jobs")
    if "hopper" in name and not runs_hopper_kernels(device):
        pytest.skip("these rows need a Hopper GPU")
    if pipelined:
        prefer_family("pipelined", tuning, device, monkeypatch)
    for selector, table in zip(("forward", "backward_dq", "backward_dkdv"), TABLES[name], strict=True):
        monkeypatch.setattr(tuning, f"select_{selector}", lambda *_, table=table: table[width])
    dtype, keys = (torch.float32, 150) if "float32" in name else (torch.bfloat16, 400)
    mask = make_mask(keys, [(0, 20), (100, keys)])
    sizes = (width, 128 if width == 192 else width)
    check(make_inputs(1, keys, (1, 1), sizes, dtype), mask, query_mask=mask, causal=True)
    assert launched.count("forward_kernel_sm90") == 2 * pipelined
    assert ("backward_dkdv_kernel_sm90" in launched) == pipelined


@pytest.mark.usefixtures("kernels", "nothing_is_brief")
@pytest.mark.parametrize("kernels", ["pipelined"], indirect=True)
@pytest.mark.parametrize("layout", [torch.clone, scrambled])
def test_a_large_call_copies_what_tma_cannot_take(make_inputs, check, layout):
    check([layout(x) for x in make_inputs(1, 140, sizes=(100, 36))])


@pytest.mark.parametrize("kernels", ["pipelined"], indirect=True)
def test_a_short_text(kernels, make_inputs, make_mask, check, monkeypatch):
    selected, select = [], tuning.select_forward
    monkeypatch.setattr(tuning, "select_forward", lambda problem: selected.append(select(problem)) or selected[-1])
    check(make_inputs(2, 77, (1, 1), queries=200), make_mask(77, [(0, 77)], [(0, 9)]))
    assert selected == [tuning.SHORT_TEXT]


def test_float32_with_the_tokens_innermost(make_inputs, make_mask, check):
    """With Hopper's own float32 rows, ptxas 12.8 made the keys' kernel read outside shared memory."""
    inputs = make_inputs(1, 989, (4, 2), dtype=torch.float32, queries=9)
    inputs = [x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in inputs]
    check(inputs, make_mask(989, [(0, 900)]), causal=True)


def test_any_strides(make_inputs, check):
    check([scrambled(x) for x in make_inputs(2, 140, sizes=(16, 16))])


@pytest.mark.usefixtures("kernels")
@pytest.mark.quick
def test_views_of_a_fused_projection_and_transposed_heads(device, check):
    q, k, v = torch.randn(1, 270, 4, 64, device=device).half().split([2, 1, 1], 2)
    check((q, k, v))
    check([x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)])


def test_expanded_heads(make_inputs, check):
    q, k, v = make_inputs(keys=270)
    check((q, k.expand_as(q), v.expand_as(q)))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_int32(make_inputs, axis):
    """q, k and v take turns, and the incoming gradient shares q's memory."""
    inputs = make_inputs(*[(3, 20, (1, 1)), (1, 257, (1, 1)), (1, 20, (3, 3))][axis])
    expected = output_and_grads(padded_attention, inputs, inputs[0])
    for index, near in enumerate(inputs):
        far = [*inputs[:index], spread_out(near, axis, 2**31 // (near.shape[axis] - 1)), *inputs[index + 1 :]]
        assert_same_bits(output_and_grads(padded_attention, far, far[0]), expected)
        del far


@pytest.mark.parametrize("axis", range(2))
def test_mask_offsets_beyond_int32(make_inputs, make_mask, axis):
    inputs, mask = make_inputs(3, 3), make_mask(3, [(0, 1)], [(1, 3)], [(2, 3)])
    assert_same_bits(padded_attention(*inputs, spread_out(mask, axis)), padded_attention(*inputs, mask))


@gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("queries", "keys", "heads"), [(256, 256, (32, 1)), (32, 2048, (4, 4))], ids=["q", "k and v"])
def test_more_than_2_31_elements(device, queries, keys, heads):
    """The last batch row lies wholly beyond 2^31 elements, in the inputs named and in the results of their shape."""
    shapes = (queries, heads[0]), (keys, heads[1])
    q, k = (torch.randn(2049, *shape, 128, device=device, dtype=torch.bfloat16) for shape in shapes)
    assert max(q[:-1].numel(), k[:-1].numel()) == 2**31
    actual = [x[[0, -1]] for x in output_and_grads(partial(padded_attention, scale=0.02), (q, k, k), q)]
    q, k = q[[0, -1]].double(), k[[0, -1]].double()
    expected = output_and_grads(partial(reference.padded_attention, scale=0.02), (q, k, k), q)
    for name, got, wanted in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_close(got, wanted, name=name)


@gpu
@pytest.mark.usefixtures("kernels")
def test_batch_times_heads_above_65535(make_inputs, check):
    check(make_inputs(2048, 17, (32, 32), (40, 40)))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"keys": 0, "queries": 3}, {"queries": 0}, {"heads": (0, 2)}])
def test_empty(make_inputs, check, shape):
    check(make_inputs(**shape))


@pytest.mark.usefixtures("kernels", "nothing_is_brief")
@pytest.mark.reruns
@pytest.mark.quick
def test_inputs_are_unchanged_and_results_repeat(device, make_inputs):
    keys, reruns = (3000, 20) if device.type == "cuda" else (130, 1)
    inputs, mask = make_inputs(2, keys, (8, 2), dtype=torch.bfloat16), torch.rand(2, keys, device=device) > 0.005
    grad = torch.randn_like(inputs[0])
    before = [x.clone() for x in (*inputs, mask, grad)]
    runs = [output_and_grads(lambda *x: padded_attention(*x, mask, query_mask=mask), inputs, grad)]
    for _ in range(reruns):
        assert_same_bits(
            output_and_grads(lambda *x: padded_attention(*x, mask, query_mask=mask), inputs, grad), runs[0]
        )
    assert_same_bits([*inputs, mask, grad], before)


@gpu
def test_memory_is_linear_in_the_length(device, make_inputs):
    def peak(tokens):
        inputs, mask = make_inputs(1, tokens, (2, 2), dtype=torch.bfloat16), torch.rand(1, tokens, device=device) > 0.01
        return peak_bytes(lambda: output_and_grads(lambda *x: padded_attention(*x, mask), inputs, inputs[0]))

    assert peak(81920) <= 10.5 * peak(8192)


@gpu
@pytest.mark.usefixtures("kernels")
def test_the_forward_pass_allocates_little_beyond_its_results(device, make_inputs):
    q, k, v = make_inputs(2, 4096, (8, 8), dtype=torch.bfloat16)
    mask = torch.rand(2, 4096, device=device) > 0.01
    results = q.nbytes + 4 * q[..., 0].numel()
    assert peak_bytes(lambda: padded_attention(q, k, v, mask, query_mask=mask)) - results < 0.01 * q.nbytes


def test_a_selected_row_that_cannot_run_is_refused(make_inputs, monkeypatch):
    monkeypatch.setattr(tuning, "select_forward", lambda _: tuning.PIPELINED_FORWARD[64])
    with pytest.raises(ValueError, match="the Hopper kernels cannot run"):
        padded_attention(*make_inputs(dtype=torch.float32))
