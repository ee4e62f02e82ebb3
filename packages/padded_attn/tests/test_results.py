"""Outputs and gradients over shapes, dtypes and layouts."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads, peak_bytes, scrambled, spread_out
from padded_attn import _tuning, padded_attention, reference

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
@pytest.mark.parametrize("sizes", [(72, 72), (40, 128)])
def test_head_sizes_that_tma_can_take(make_inputs, make_mask, check, sizes):
    check(make_inputs(1, 270, (1, 1), sizes, torch.bfloat16), make_mask(270, [(0, 130), (200, 270)]))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("scale", [0.0, -0.2, 1])
def test_scales(make_inputs, check, scale):
    check(make_inputs(keys=270, heads=(1, 1), dtype=torch.bfloat16), scale=scale)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("outlier", [None, 7, 200, 399])
@pytest.mark.parametrize("offset", [-40, 40])
def test_extreme_logits(make_inputs, offset, outlier):
    """All logits are far from 0, and one may be too far above the rest for a softmax without a running maximum."""
    q, k, v = make_inputs(keys=400, heads=(1, 1), dtype=torch.bfloat16, queries=260)
    q[:, 130:, :, 0], k[..., 0] = 64, offset
    if outlier is not None:
        k[:, outlier, :, 0] += 16
    assert_close(padded_attention(q, k, v), reference.padded_attention(q.double(), k.double(), v.double()))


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
    "pipelined": (_tuning.PIPELINED_FORWARD, _tuning.PIPELINED_GRAD_QUERIES, _tuning.PIPELINED_GRAD_KEYS),
    "short": (_tuning.SHORT_FORWARD, _tuning.SHORT_GRAD_QUERIES, _tuning.SHORT_GRAD_KEYS),
    "short text": ({64: _tuning.SHORT_TEXT, 128: _tuning.ONE_KEY_TILE}, _tuning.PORTABLE, _tuning.PORTABLE),
    "hopper": (_tuning.HOPPER_FORWARD, _tuning.HOPPER_GRAD_QUERIES, _tuning.HOPPER_GRAD_KEYS),
    "few queries": (_tuning.FEW_QUERIES, _tuning.PORTABLE, _tuning.PORTABLE),
    "portable": (_tuning.PORTABLE,) * 3,
    "float32": (_tuning.FLOAT32,) * 3,
}


@pytest.mark.parametrize(("name", "width"), [(name, width) for name, tables in TABLES.items() for width in tables[0]])
def test_every_tile_row(device, make_inputs, make_mask, check, monkeypatch, name, width):
    if (
        name in ("pipelined", "short", "hopper")
        and device.type == "cuda"
        and torch.cuda.get_device_capability()[0] != 9
    ):
        pytest.skip("these rows need a Hopper GPU")
    for selector, table in zip(("forward", "grad_queries", "grad_keys"), TABLES[name], strict=True):
        if width in table:
            monkeypatch.setattr(_tuning, f"select_{selector}", lambda *_, table=table: table[width])
    dtype, keys = (torch.float32, 150) if name == "float32" else (torch.bfloat16, 400)
    mask = make_mask(keys, [(0, 20), (100, keys)])
    check(make_inputs(1, keys, (1, 1), (width, width), dtype), mask, query_mask=mask, causal=True)


def test_any_strides(make_inputs, check):
    check([scrambled(x) for x in make_inputs(2, 140, sizes=(16, 16))])


@pytest.mark.usefixtures("kernels")
@pytest.mark.quick
def test_views_of_a_fused_projection_and_transposed_heads(device, check):
    q, k, v = torch.randn(1, 270, 4, 64, device=device).half().split([2, 1, 1], 2)
    check((q, k, v))
    check((q.transpose(1, 2).contiguous().transpose(1, 2), k.expand(1, 270, 2, 64), v.expand(1, 270, 2, 64)))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_int32(make_inputs, axis):
    inputs = make_inputs(3, 3, (3, 3))
    expected = output_and_grads(padded_attention, inputs, inputs[0])
    far = [spread_out(x, axis) if index == axis else x for index, x in enumerate(inputs)]
    assert_same_bits(output_and_grads(padded_attention, far, inputs[0]), expected)


@pytest.mark.parametrize("axis", range(2))
def test_mask_offsets_beyond_int32(make_inputs, make_mask, axis):
    inputs, mask = make_inputs(3, 3), make_mask(3, [(0, 1)], [(1, 3)], [(2, 3)])
    assert_same_bits(padded_attention(*inputs, spread_out(mask, axis)), padded_attention(*inputs, mask))


@gpu
@pytest.mark.usefixtures("kernels")
def test_more_than_2_31_elements(make_inputs):
    q, k, v = make_inputs(1, 256, (32, 1), (128, 128), torch.bfloat16)
    out = padded_attention(*(x.expand(2**31 // q.numel() + 1, *x.shape[1:]) for x in (q, k, v)))
    assert_close(out[-1:], reference.padded_attention(q.double(), k.double(), v.double()))


@gpu
@pytest.mark.usefixtures("kernels")
def test_batch_times_heads_above_65535(make_inputs, check):
    check(make_inputs(2048, 1, (32, 32)), atol=1e-5)


@pytest.mark.parametrize("shape", [{"batch": 0}, {"keys": 0, "queries": 3}, {"queries": 0}, {"heads": (0, 2)}])
def test_empty(make_inputs, check, shape):
    check(make_inputs(**shape))


@pytest.mark.usefixtures("kernels")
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
