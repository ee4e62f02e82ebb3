"""`pair_bias_attention` and its gradients agree with the reference in float64."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_softmax as package
from fused_softmax import pair_bias_attention, reference
from fused_softmax._pair_bias import ops, tuning
from kernel_shared import assert_close, testing, transforms
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.copied.device import DeviceInfo
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits, output_and_grads

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS


@pytest.fixture
def make_inputs(device):
    def make(rows=(2,), heads=2, queries=70, keys=70, size=32, dtype=torch.float16):
        """q, k, v and the pair bias, as the views that models make of their projections."""
        tokens = [torch.randn(*rows, n, heads, size, device=device).transpose(-2, -3) for n in (queries, keys, keys)]
        bias = torch.randn(*rows[:-1], 1, queries, keys, heads, device=device).movedim(-1, -3)
        return [x.to(dtype) for x in (*tokens, bias)]

    return make


@pytest.fixture(params=["portable", "hopper"])
def kernels(request, device, monkeypatch, launched):
    """Run the test with each family of kernels, and fail it unless that family ran."""
    hopper = request.param == "hopper"
    if hopper and not testing.runs_hopper_kernels(device):
        pytest.skip("needs a Hopper GPU")
    # Few programs, so that each takes several jobs.
    testing.pretend_device(DeviceInfo("nvidia", (9, 0) if hopper else (8, 0), 0, 2), monkeypatch)
    monkeypatch.setattr(tuning, "FEWEST_PIPELINED_LOGITS", 0)
    yield
    for name in ("attend", "grad_q", "grad_kv", "grad_bias"):
        assert (f"{name}_kernel_sm90" in launched) == hopper


def check(inputs, mask=None, mask_bias=None, rms=None, **options):
    def run(function, tensors, **more):
        def attend(q, k, v, bias):
            return function(q, k, v, bias if mask_bias is None else [mask_bias, bias], mask, **options, **more)

        return output_and_grads(attend, tensors, grad)

    grad = torch.randn_like(inputs[0])
    actual = run(pair_bias_attention, inputs, backend="triton")
    expected = run(reference.pair_bias_attention, [x.double() for x in inputs])
    for name, got, wanted in zip(("out", "dq", "dk", "dv", "dbias"), actual, expected, strict=True):
        assert_close(got, wanted, rms=rms or max(RMS_FLOOR[grad.dtype], RMS_FLOOR[got.dtype]), name=name)
    return actual


def random_mask(inputs, share=0.7):
    *rows, _, keys, _ = inputs[1].shape
    return torch.rand(*rows, keys, device=inputs[1].device) < share


@pytest.mark.parametrize(("keys", "size"), [(2, 32), (8, 32), (100, 2)])
def test_gradients_that_cancel(make_inputs, monkeypatch, keys, size):
    """The values are alike, so the output's rounding is as large as the differences that the gradients come from."""
    monkeypatch.setattr(tuning, "FEWEST_PIPELINED_LOGITS", 0)
    q, k, v, bias = make_inputs(keys=keys, size=size, dtype=torch.bfloat16)
    mask = random_mask((q, k)) | (torch.arange(keys, device=q.device) < 2)
    check((q, k, 1 + v / 64, bias), mask)


def test_the_reference_is_openfolds_formula(make_inputs):
    q, k, v, bias = inputs = make_inputs((2, 3), queries=5, keys=9, dtype=torch.float32)
    mask = random_mask(inputs)
    mask[0, 1] = False
    mask_bias = 1e9 * (mask[..., None, None, :].float() - 1)
    expected = (q @ k.mT / math.sqrt(32) + mask_bias + bias).softmax(-1) @ v
    for arguments in ((bias, mask), ([mask_bias, bias],), ([bias, mask_bias],), (bias, mask[..., None, None, :])):
        out = reference.pair_bias_attention(q, k, v, *arguments)
        assert_close(out, expected)
        assert out.stride() == q.stride()


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (8, torch.bfloat16),
        pytest.param(32, torch.bfloat16, marks=pytest.mark.quick),
        (48, torch.float16),
        (128, torch.float16),
        (1, torch.float32),
        (24, torch.float32),
        (64, torch.float32),
        (100, torch.float32),
    ],
)
def test_head_sizes_and_odd_lengths(make_inputs, size, dtype):
    inputs = make_inputs(heads=1 if size > 32 else 2, queries=67, keys=75, size=size, dtype=dtype)
    results = check(inputs, random_mask(inputs))
    assert [x.stride() for x in results[:4]] == [x.stride() for x in (inputs[0], *inputs[:3])]


@pytest.mark.parametrize(
    ("size", "queries", "keys", "bias_dtype"),
    [(8, 131, 70, torch.bfloat16), (24, 60, 200, torch.float32), (32, 197, 259, torch.bfloat16)],
)
def test_rows_that_end_at_different_keys(make_inputs, kernels, device, size, queries, keys, bias_dtype):
    *tokens, bias = make_inputs((2, 3), 1, queries, keys, size, torch.bfloat16)
    stops = torch.tensor([[keys, 5, 66], [0, keys - 1, 0]], device=device)
    mask = random_mask(tokens, 0.9) & (torch.arange(keys, device=device) < stops[..., None])
    check([*tokens, bias.to(bias_dtype)], mask)


def test_wider_heads_take_two_of_the_hopper_kernels(make_inputs, device, monkeypatch, launched):
    if not testing.runs_hopper_kernels(device):
        pytest.skip("needs a Hopper GPU")
    testing.pretend_device(DeviceInfo("nvidia", (9, 0), 0, 2), monkeypatch)
    monkeypatch.setattr(tuning, "FEWEST_PIPELINED_LOGITS", 0)
    inputs = make_inputs((3,), 1, 130, 75, 48)
    check(inputs, random_mask(inputs))
    assert [name for name in launched if name.endswith("_sm90")] == ["attend_kernel_sm90", "grad_bias_kernel_sm90"]


def test_a_hopper_row_is_refused_on_another_gpu(make_inputs, monkeypatch):
    testing.pretend_device(DeviceInfo("nvidia", (8, 0), 0, 2), monkeypatch)
    monkeypatch.setattr(tuning, "select_attend", lambda _: tuning.PIPELINED_ATTEND[32])
    with pytest.raises(ValueError, match="the Hopper kernels do not take this call"):
        pair_bias_attention(*make_inputs(), backend="triton")


def test_nan_in_a_real_pair_reaches_only_its_own_query(make_inputs, kernels):
    inputs = make_inputs((2,), 1, 9, 11)
    inputs[3][..., 4, 7] = math.nan
    out, dq, *_ = output_and_grads(pair_bias_attention, inputs, inputs[0])
    for result in (out, dq):
        assert result[:, :, 4].isnan().all() and result.isnan().sum() == result[:, :, 4].numel()


@pytest.mark.parametrize("form", ["mask", "-1e9", "-inf"])
def test_hidden_keys_may_hold_nan_and_an_empty_row_gives_the_mean(make_inputs, kernels, form):
    q, k, v, bias = inputs = make_inputs((3,), 1, 40, 140)
    mask = random_mask(inputs)
    mask[0, :66] = mask[1] = mask[:, 120:] = False
    k[~mask[:, None]] = v[0, :, :66] = v[2, :, 120:] = q[1] = bias[..., 120:] = math.nan
    hiding = {"mask": mask} if form == "mask" else {"mask_bias": torch.where(mask, 0, float(form))[:, None, None]}
    out, dq, dk, _, dbias = check(inputs, **hiding)
    assert_close(out[1], v[1].double().mean(1, keepdim=True).expand_as(out[1]))
    assert not dq[1].any() and not dk[~mask[:, None]].any() and not dbias[..., 120:].any()


def test_a_mask_bias_that_does_not_hide_is_added(make_inputs, kernels, device):
    inputs = make_inputs(heads=1)
    mask_bias = torch.randn(2, 1, 1, 70, device=device) + torch.tensor([0, -1e5], device=device).view(2, 1, 1, 1)
    check(inputs, random_mask(inputs), mask_bias, scale=-0.3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_logits_of_several_hundred(make_inputs, kernels, dtype):
    """A large part that all keys share, and a large bias that a few of them share."""
    q, k, _, bias = inputs = make_inputs(heads=1, keys=150, dtype=dtype)
    q[..., 0], k[..., 0] = 40, 20
    bias[..., 70::9] += 400
    check(inputs, scale=0.5, rms=4 * RMS_FLOOR[dtype])


def test_a_pair_bias_that_swallows_the_logits_gives_uniform_weights(make_inputs, kernels):
    q, k, v, bias = make_inputs((2,), 1)
    out, _, _, dv, _ = output_and_grads(pair_bias_attention, (q, k, v, torch.full_like(bias.float(), -1e30)), q)
    assert_close(out, v.double().mean(2, keepdim=True).expand_as(out))
    assert_close(dv, q.double().mean(2, keepdim=True).expand_as(dv))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 1, 1, 9, 11), torch.float32), ((2, 1, 11), torch.float64), ((9, 11), torch.bfloat16)]
)
def test_a_broadcast_bias_gets_its_gradient_in_its_own_shape(make_inputs, device, shape, dtype):
    check([*make_inputs((2, 2), 2, 9, 11)[:3], torch.randn(shape, device=device, dtype=dtype)])


def test_samples_that_share_a_bias_pack_it_once(make_inputs):
    *tokens, bias = make_inputs((2, 3, 1), 1, 9, 11)
    with testing.recorded_preparations() as prepared:
        check([*tokens, bias[:, :1]], random_mask(tokens))
    packed = [x.arguments[1] for each in prepared for x in each.launches if x.kernel.fn.__name__ == "pack_bias_kernel"]
    assert [x.shape[0] for x in packed] == [2, 2, 2]


def test_a_mask_bias_alone_hides_and_shifts_in_a_single_row(make_inputs, backend):
    q, k, v, _ = make_inputs((1,), 1, 4, 6, dtype=torch.float32)
    hidden = pair_bias_attention(q, k, v, [q.new_full((1, 1, 1, 6), -math.inf)], backend=backend)
    assert_close(hidden, v.double().mean(2, keepdim=True).expand_as(q))
    shifted = pair_bias_attention(q, k, v, [q.new_full((1, 1, 1, 6), -1e7)], backend=backend)
    assert_close(shifted, torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double()))


def test_the_rows_of_the_bias_gradient_are_split(make_inputs, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_GRAD_BIAS_ROWS", 2)
    inputs = make_inputs((2, 5), 1, 9, 11)
    check(inputs, random_mask(inputs))


def test_the_ending_node_and_leading_axes_that_do_not_merge(make_inputs, kernels):
    tokens = [x.transpose(0, 1).transpose(2, 4) for x in make_inputs((2, 2, 9), 1, 9, 9, 8)[:3]]
    bias = make_inputs((2, 1, 9), 1, 9, 9)[3].mT
    check([*tokens, bias], random_mask(tokens).mT.float())


def test_any_strides_and_offsets_beyond_32_bits(make_inputs):
    inputs = make_inputs((3,), 1, 9, 11, 5)
    check([testing.scrambled(x) for x in inputs], testing.scrambled(random_mask(inputs).long()))
    check([testing.spread_out(inputs[0], 0), *inputs[1:]])


def test_no_bias(make_inputs, backend):
    q, k, v, _ = make_inputs(heads=1)
    expected = output_and_grads(torch.nn.functional.scaled_dot_product_attention, [x.double() for x in (q, k, v)], q)
    actual = output_and_grads(lambda *x: pair_bias_attention(*x, backend=backend), (q, k, v), q)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("empty", [{"rows": (0,)}, {"rows": (0, 2)}, {"heads": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_tensors(make_inputs, backend, empty):
    inputs = make_inputs(**empty)
    results = output_and_grads(lambda *x: pair_bias_attention(*x, backend=backend), inputs, inputs[0])
    assert [x.shape for x in results] == [x.shape for x in (inputs[0], *inputs)] and not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q[0], ValueError, r"q must have shape \[..., R, H, Q, D\]"),
        ("q", lambda q: q.repeat(1, 1, 1, 5), ValueError, "head size must be from 1 to 128, got 160"),
        ("k", lambda k: k.float(), TypeError, "k must have dtype"),
        ("v", lambda v: v[:, :, 1:], ValueError, "v must have shape"),
        ("bias", lambda b: b.expand(2, -1, -1, -1), ValueError, r"shared by q's 2 rows.*unsqueeze\(-4\)"),
        ("bias", lambda b: b.new_zeros(3, 1, 1, 70), ValueError, "the mask bias in bias must broadcast"),
        ("bias", lambda b: b[..., 1:], ValueError, "the pair bias in bias must broadcast"),
        ("bias", lambda b: [b] * 3, ValueError, "at most a mask bias and a pair bias"),
        ("bias", lambda b: [None, b], TypeError, "bias must be a tensor or a sequence of tensors"),
        ("bias", lambda b: b > 0, TypeError, "bias must have dtype"),
        ("bias", lambda b: b.new_zeros(2, 1, 1, 70).requires_grad_(), ValueError, "mask bias in bias gets no gradient"),
        ("mask", lambda mask: mask[0], ValueError, r"mask must have shape \[..., R, K\]"),
        ("mask", lambda mask: mask[:, 1:], ValueError, "mask must broadcast"),
        ("scale", lambda _: "1", TypeError, "scale must be a Python number"),
    ],
)
def test_refusals(make_inputs, backend, name, change, error, message):
    arguments = dict(zip(("q", "k", "v", "bias"), inputs := make_inputs(), strict=True), mask=random_mask(inputs))
    with pytest.raises(error, match=message):
        pair_bias_attention(**arguments | {name: change(arguments.get(name))}, backend=backend)


def test_every_parameter_counts(make_inputs):
    def setting(scale):
        inputs = [x.requires_grad_() for x in make_inputs((1,), 1, 9, 20)]
        return dict(zip(("q", "k", "v", "bias"), inputs, strict=True), mask=random_mask(inputs), scale=scale)

    assert_every_parameter_counts(pair_bias_attention, setting(0.1), setting(0.9))


def test_the_reference_compiles(make_inputs):
    inputs = make_inputs(queries=5, keys=7, dtype=torch.float32)
    assert_close(testing.compiled(reference.pair_bias_attention)(*inputs), reference.pair_bias_attention(*inputs))


def test_compile_with_dynamic_shapes(make_inputs):
    def attend(q, k, v, bias):
        return pair_bias_attention(q, k, v, [bias], k[:, 0, :, 0] < 1)

    compiled = testing.compiled(attend)
    for length, stance in ((7, "default"), (130, "fail_on_recompile")):
        inputs = make_inputs((3,), 2, length, length + 2, 16)
        with torch.compiler.set_stance(stance):
            assert_same_bits(*(output_and_grads(each, inputs, inputs[0]) for each in (compiled, attend)))


def test_opcheck(make_inputs):
    inputs = [x.requires_grad_() for x in make_inputs((2,), 1, 5, 7)]
    assert set(torch.library.opcheck(ops.FORWARD.op, (*inputs, None, random_mask(inputs), 0.3)).values()) == {"SUCCESS"}


def test_autocast_and_checkpointing(make_inputs, device):
    *tokens, bias = make_inputs((2,), 1, 5, 7)
    expected = output_and_grads(pair_bias_attention, (*tokens, bias), tokens[0])
    leaves = [x.float().requires_grad_() for x in tokens]
    with torch.autocast(device.type, torch.float16):
        out = checkpoint(pair_bias_attention, *leaves, bias.requires_grad_(), use_reentrant=True)
    out.backward(tokens[0])
    assert_same_bits([out, *(x.grad.half() for x in (*leaves, bias))], expected)


def self_attention(x, backend):
    return pair_bias_attention(x, x.sin(), x.cos(), x[:1, :, :, :3], backend=backend)


@pytest.mark.parametrize("mode", [*transforms.REVERSE_MODES, transforms.batched_gradients])
def test_transforms_match_the_reference(device, mode):
    transforms.assert_matches_reference(mode, self_attention, torch.randn(2, 1, 3, 4, device=device))


@pytest.mark.parametrize(("mode", "reason"), [(transforms.jvp, "forward-mode"), (transforms.grad_of_grad, "second")])
def test_other_derivatives_are_refused(device, mode, reason):
    transforms.assert_refused(mode, self_attention, torch.randn(2, 1, 3, 4, device=device), f"no {reason} derivative")


@pytest.mark.gpu
@pytest.mark.reruns
def test_reruns_graphs_and_side_streams(make_inputs):
    inputs = make_inputs((1, 259), 4, 259, 259, dtype=torch.bfloat16)
    mask = random_mask(inputs, 0.9)
    check(inputs, mask)

    def step(*tensors):
        return output_and_grads(lambda *x: pair_bias_attention(*x, mask), tensors, tensors[0])

    graph, results = testing.captured(lambda: step(*inputs))
    mask[:, 200:] = False
    for _ in range(20):
        graph.replay()
        assert_same_bits(results, step(*inputs))
    assert_same_bits(testing.on_side_stream(step, *inputs), results)


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits(make_inputs):
    inputs = make_inputs((813,), 4, 813, 813, dtype=torch.bfloat16)
    grad = torch.zeros_like(inputs[0])
    grad[-2:].normal_()
    *of_tokens, of_bias = output_and_grads(pair_bias_attention, inputs, grad)
    last_rows = [x[-2:].double() for x in inputs]
    expected = output_and_grads(reference.pair_bias_attention, last_rows, grad[-2:])
    for got, wanted in zip([*(x[-2:] for x in of_tokens), of_bias], expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.gpu
def test_new_lengths_compile_few_variants(make_inputs, tmp_path):
    fresh = testing.vendored(package, tmp_path)
    with testing.recorded_compiles() as compiles:
        for length in range(2, 300, 3):
            inputs = make_inputs((1, length), 4, length, length)
            output_and_grads(fresh.pair_bias_attention, inputs, inputs[0])
    # Six portable kernels, and the one for dq again to correct the delta of a few keys.
    assert len(compiles) == 7 + 4 * testing.runs_hopper_kernels(inputs[0].device)
