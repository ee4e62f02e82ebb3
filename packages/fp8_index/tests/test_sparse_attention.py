"""`sparse_attention`, its gradients and `attention_target` agree with the reference in float64."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fp8_index import attention_target, reference, sparse_attention
from fp8_index._sparse import ops, tuning
from kernel_shared import assert_close, testing, transforms
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.copied.device import DeviceInfo, device_info
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.sparse import fp8_cache, selection
from kernel_shared.testing import assert_same_bits, output_and_grads

pytestmark = transforms.IGNORE_PYTORCH_WARNINGS
SCALE = 0.11
small = partial(sparse_attention, scale=SCALE, value_size=32)


@pytest.fixture
def make_inputs(device):
    def make(queries=3, heads=5, size=48, keys=90, picks=70, dtype=torch.float16):
        q, kv = (torch.randn(*shape, size, device=device).to(dtype) for shape in ((queries, heads), (keys,)))
        return q, *selection(kv, queries, picks)

    return make


@pytest.fixture(params=["portable", "portable, split", "hopper", "hopper, split"])
def kernels(request, device, monkeypatch, launched):
    """Run the test with each forward kernel, and fail it unless that one ran."""
    hopper, split = "hopper" in request.param, "split" in request.param
    if hopper and not testing.runs_hopper_kernels(device):
        pytest.skip("needs a Hopper GPU")
    testing.pretend_device(DeviceInfo("nvidia", (9, 0) if hopper else (8, 0), 0, 64 if split else 2), monkeypatch)
    monkeypatch.setattr(tuning, "SHORTEST_SPLIT", 32)
    yield
    assert ("forward_kernel_sm90" in launched, "combine_kernel" in launched) == (hopper, split)


def exact(tensor):
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def check_forward(q, kv, indices, sinks=None, **options):
    out, lse = sparse_attention(q, kv, indices, SCALE, sinks=sinks, **options, return_lse=True, backend="triton")
    wanted = reference.sparse_attention(
        exact(q), exact(kv), indices, SCALE, sinks=exact(sinks), **options, return_lse=True
    )
    assert_close(out, wanted[0], name="out")
    assert_close(lse, wanted[1], rms=RMS_FLOOR[q.dtype] if kv.dtype == torch.uint8 else None, name="lse")
    return out, lse


def check_gradients(q, kv, indices, sinks=None, value_size=32):
    grads = torch.randn_like(q[..., :value_size]), torch.randn(q.shape[:2], device=q.device)

    def run(function, *tensors):
        leaves = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        results = function(*leaves[:2], indices, SCALE, value_size=value_size, sinks=leaves[2], return_lse=True)
        wanted = [x for x in leaves if x is not None and x.requires_grad]
        return torch.autograd.grad(results, wanted, [grad.to(x.dtype) for grad, x in zip(grads, results, strict=True)])

    actual = run(partial(sparse_attention, backend="triton"), q, kv, sinks)
    expected = run(reference.sparse_attention, *map(exact, (q, kv, sinks)))
    for name, got, wanted in zip(("dq", "dkv", "dsinks"), actual, expected, strict=False):
        # A sink's gradient is one sum of terms with both signs, each of which holds the output's rounding.
        assert_close(got, wanted, rms=RMS_FLOOR[q.dtype], atol=RMS_FLOOR[q.dtype] * (got.ndim == 1), name=name)
    return actual


def test_the_reference_is_dense_attention_to_the_selected_keys(device):
    q, kv = torch.randn(2, 3, 12, device=device).double(), torch.randn(7, 12, device=device).double()
    indices = torch.tensor([[5, -1, 0, 5], [7, 2, 6, -3]], device=device)
    out, lse = reference.sparse_attention(q, kv, indices, 0.3, value_size=8, return_lse=True)
    target = reference.attention_target(q, kv, indices, lse, 0.3)
    for row, (chosen, places) in enumerate([([5, 0, 5], [0, 2, 3]), ([2, 6], [1, 2])]):
        logits = 0.3 * q[row] @ kv[chosen].T
        assert_close(out[row], logits.softmax(1) @ kv[chosen, :8])
        assert_close(lse[row], logits.logsumexp(1))
        assert_close(target[row, places], logits.softmax(1).sum(0))
    assert_close(target.sum(1), torch.full((2,), 3.0, dtype=torch.float64))


@pytest.mark.quick
@pytest.mark.parametrize(("heads", "size", "dtype"), [(65, 576, torch.bfloat16), (20, 512, torch.float16)])
def test_the_sizes_of_real_models(make_inputs, kernels, heads, size, dtype):
    q, kv, indices = make_inputs(3, heads, size, picks=150, dtype=dtype)
    sinks = None if size == 576 else torch.randn(heads, device=q.device).index_fill(0, indices.new_zeros(1), -math.inf)
    out, lse = check_forward(q, kv, indices.int() if size == 576 else indices, sinks)
    assert not out[-1].any()
    assert_close(lse[-1], torch.full_like(lse[-1], -math.inf) if sinks is None else sinks)


def test_an_fp8_cache_with_gaps_between_its_pages(make_inputs, kernels):
    q, kv, indices = make_inputs(3, 17, 576, 96, dtype=torch.bfloat16)
    cache = torch.stack([fp8_cache(kv).view(6, 16, 1, 656)] * 2, 1)[:, 1]
    out, _ = check_forward(q, cache, indices)
    assert_close(out, reference.sparse_attention(q.double(), kv.double(), indices, SCALE), rms=0.1)


@pytest.mark.parametrize(("heads", "size", "value_size"), [(1, 1, 1), (3, 40, 24), (70, 16, 16), (128, 100, 36)])
def test_other_sizes(make_inputs, heads, size, value_size):
    inputs = make_inputs(2, heads, size, picks=37)
    check_forward(*inputs, value_size=value_size)
    check_gradients(*inputs, value_size=value_size)


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients(make_inputs, launched, dtype, repeatable):
    torch.use_deterministic_algorithms(repeatable, warn_only=True)
    q, kv, indices = make_inputs(5, dtype=dtype)
    dq, dkv, _ = check_gradients(q, kv.view(9, 10, 1, -1), indices, torch.randn(5, device=q.device))
    assert not dq[-1].any() and not dkv.flatten(0, 2)[kv.isnan().any(1)].any()
    assert ("key_sums_kernel" in launched) == repeatable


@pytest.mark.parametrize(("heads", "size", "repeatable"), [(65, 576, False), (7, 576, True), (7, 512, False)])
def test_the_hopper_kernels_gradients(make_inputs, device, monkeypatch, launched, heads, size, repeatable):
    if not testing.runs_hopper_kernels(device):
        pytest.skip("needs a Hopper GPU")
    testing.pretend_device(DeviceInfo("nvidia", (9, 0), 0, 2), monkeypatch)
    torch.use_deterministic_algorithms(repeatable, warn_only=True)
    check_gradients(*make_inputs(3, heads, size, picks=70, dtype=torch.bfloat16), value_size=512)
    assert {"grad_q_kernel_sm90", "grad_kv_kernel_sm90"} <= set(launched)


@pytest.mark.parametrize(("keys", "picks"), [(3, 40), (90, 8)])
def test_gradients_that_cancel(make_inputs, device, keys, picks):
    """The values are large and alike, so the output's rounding swamps the differences that dq comes from."""
    q, kv, indices = make_inputs(keys=keys, picks=picks, dtype=torch.bfloat16)
    q[..., :32], kv[:, :32] = 0, 8 + kv[:, :32] / 8
    grad = torch.randn_like(q[..., :32])
    attend = partial(small, indices=indices, backend="triton")
    dq = output_and_grads(attend, (q, kv), grad)[1]
    expected = output_and_grads(partial(attend, backend="reference"), (q.double(), kv.double()), grad)[1]
    assert_close(dq[..., 32:], expected[..., 32:])
    check_gradients(*make_inputs(keys=keys, picks=picks), torch.randn(5, device=device))


@pytest.mark.parametrize("picks", [4, 40])
def test_huge_sinks_leave_no_gradient(make_inputs, device, picks):
    q, kv, indices = make_inputs(heads=16, picks=picks, dtype=torch.bfloat16)
    inputs = q, kv, 1e9 * (1 + torch.rand(16, device=device))
    results = output_and_grads(
        lambda q, kv, sinks: small(q, kv, indices, sinks=sinks, backend="triton"), inputs, q[..., :32]
    )
    assert not any(result.any() for result in results)


def test_gradients_at_the_size_of_real_models_and_from_an_fp8_cache(make_inputs):
    q, kv, indices = make_inputs(2, 16, 576, 40, 33, torch.bfloat16)
    check_gradients(q, testing.scrambled(kv), indices, value_size=512)
    check_gradients(q, fp8_cache(kv), indices, value_size=512)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_repeatable_sums_keep_their_accuracy_at_any_size(make_inputs, size):
    q, kv, indices = make_inputs(dtype=torch.bfloat16)
    grad = torch.randn_like(q[..., :32]) * size
    actual = output_and_grads(partial(small, indices=indices), (q, kv), grad)
    expected = output_and_grads(partial(small, indices=indices, backend="reference"), (q.double(), kv.double()), grad)
    assert_close(actual[2], expected[2])


def test_a_hopper_row_is_refused_for_other_sizes(device, monkeypatch):
    q, indices = torch.randn(3, 2, 48, device=device).half(), torch.zeros(3, 4, dtype=torch.int32, device=device)
    monkeypatch.setattr(tuning, "select_forward", lambda _: tuning.PIPELINED)
    with pytest.raises(ValueError, match="the Hopper kernels cannot run this call"):
        sparse_attention(q, q[0], indices, 0.2, value_size=32, backend="triton")


def test_sorting_the_keys_changes_no_gradient(device, monkeypatch):
    q, (kv, indices) = torch.randn(3, 2, 48, device=device).half(), selection(torch.randn(40, 48, device=device), 3, 37)
    given = indices.clone()

    def gradients(backend, dtype):
        attend = partial(sparse_attention, indices=indices, scale=0.2, value_size=32, backend=backend)
        return testing.output_and_grads(attend, [q.to(dtype), kv.half().to(dtype)], q[..., :32].to(dtype))

    monkeypatch.setattr(tuning, "MOST_UNSORTED_BYTES", 0)
    for got, wanted in zip(gradients("triton", torch.half), gradients("reference", torch.double), strict=True):
        assert_close(got, wanted)
    assert indices.equal(given)


def test_repeatable_sums_do_not_depend_on_the_order_of_the_queries(make_inputs):
    q, kv, indices = make_inputs(12, keys=8, picks=9)
    grad = torch.randn_like(q[..., :32])
    forwards = output_and_grads(partial(small, indices=indices), (q, kv), grad)[2]
    assert_same_bits(
        output_and_grads(partial(small, indices=indices.flip(0)), (q.flip(0), kv), grad.flip(0))[2], forwards
    )
    grad[0] = math.nan
    spoiled = output_and_grads(partial(small, indices=indices[:, :2]), (q, kv), grad)[2].isnan().any(1)
    assert spoiled.any() and set(spoiled.nonzero().flatten().tolist()) <= set(indices[0, :2].tolist())


def test_huge_logits_give_the_best_keys_value(make_inputs, kernels):
    q, kv, indices = make_inputs(3, 17, 512, dtype=torch.bfloat16)
    check_forward(q * 2.0**14, kv * 2.0**14, indices)


@pytest.mark.parametrize("form", ["float", "fp8"])
def test_the_target(make_inputs, form):
    q, kv, indices = make_inputs(3, *((130, 100) if form == "float" else (3, 576)), picks=140, dtype=torch.bfloat16)
    kv = kv if form == "float" else fp8_cache(kv)
    lse = sparse_attention(q, kv, indices, SCALE, value_size=min(q.shape[2], 512), return_lse=True)[1]
    target = attention_target(q.requires_grad_(), kv, indices, testing.scrambled(lse), SCALE, backend="triton")
    expected = reference.attention_target(q.double(), exact(kv), indices, lse, SCALE)
    assert_close(target, expected, rms=RMS_FLOOR[q.dtype] if form == "fp8" else None)
    assert_close(target.sum(1), target.new_tensor([q.shape[1]] * 2 + [0]))
    assert not target.requires_grad and not target[indices < 0].any()


def test_any_strides_and_offsets_beyond_32_bits(make_inputs):
    q, kv, indices = make_inputs(keys=9, picks=20)
    sinks = torch.randn(5, device=q.device)
    for inputs in (
        map(testing.scrambled, (q, kv, indices, sinks)),
        (q, testing.spread_out(kv.view(3, 3, 48), 0), indices),
    ):
        inputs = list(inputs)
        check_forward(*inputs, value_size=32)
        check_gradients(*inputs)
    check_forward(q, kv, indices.clamp(min=0) + 2**32 * (indices % 2), value_size=32)


@pytest.mark.parametrize("empty", ["queries", "heads", "keys", "picks"])
def test_empty_tensors(make_inputs, backend, empty):
    q, kv, indices = make_inputs(**{empty: 0})
    results = output_and_grads(partial(small, indices=indices, backend=backend), (q, kv), q[..., :32])
    target = attention_target(q, kv, indices, small(q, kv, indices, return_lse=True)[1], SCALE, backend=backend)
    assert [x.shape for x in (*results[1:], target)] == [q.shape, kv.shape, indices.shape]
    assert not any(x.any() for x in (*results, target))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q[0], ValueError, r"q must have shape \[M, H, W\]"),
        ("kv", lambda kv: kv.float(), TypeError, "kv must have dtype"),
        ("kv", lambda kv: kv[:, 1:], ValueError, r"kv must have shape \[N, 48\]"),
        ("kv", lambda kv: kv.view(9, 5, 2, 48), ValueError, r"\[pages, P, 1, 48\]"),
        ("kv", lambda kv: kv.new_zeros(4, 656, dtype=torch.uint8), ValueError, "q, for an FP8 cache, must have shape"),
        ("indices", lambda x: x[1:], ValueError, r"indices must have shape \[M, k\]"),
        ("indices", lambda x: x.float(), TypeError, "indices must have dtype"),
        ("scale", lambda _: None, TypeError, "scale must be a Python number"),
        ("value_size", lambda _: 512, ValueError, "value_size must be at most q's last axis, 48"),
        ("sinks", lambda x: x[1:], ValueError, r"sinks must have shape \[H\]"),
    ],
)
def test_refusals(make_inputs, backend, name, change, error, message):
    q, kv, indices = make_inputs()
    arguments = {"q": q, "kv": kv, "indices": indices, "scale": 1, "value_size": 32, "sinks": q[0, :, 0]}
    with pytest.raises(error, match=message):
        sparse_attention(**arguments | {name: change(arguments[name])}, backend=backend)


def test_what_only_the_kernels_refuse(make_inputs):
    q, kv, indices = make_inputs(size=576)
    with pytest.raises(TypeError, match="q must have dtype"):
        sparse_attention(q.float(), kv.float(), indices, 1, backend="triton")
    with pytest.raises(ValueError, match="at most 64 longer, got 500 and 576"):
        sparse_attention(q, kv, indices, 1, value_size=500, backend="triton")
    with pytest.raises(ValueError, match="kv must have contiguous FP8 rows"):
        sparse_attention(q, testing.scrambled(fp8_cache(kv)), indices, 1, backend="triton")


def test_every_parameter_counts(make_inputs):
    def setting(scale, **others):
        q, kv, indices = make_inputs(picks=9)
        return {"q": q, "kv": kv.nan_to_num(), "indices": indices, "scale": scale} | {
            name: torch.randn(x, device=q.device) if type(x) is tuple else x for name, x in others.items()
        }

    first = setting(0.1, value_size=32, sinks=(5,), return_lse=False)
    assert_every_parameter_counts(sparse_attention, first, setting(0.9, value_size=16, sinks=(5,), return_lse=True))
    assert_every_parameter_counts(attention_target, setting(0.1, lse=(3, 5)), setting(0.2, lse=(3, 5)))


def test_compile_with_dynamic_shapes_and_opcheck(make_inputs):
    def attend(q, kv, indices):
        out, lse = sparse_attention(q, kv, indices, SCALE, value_size=32, return_lse=True)
        return torch.cat([out.flatten(1), attention_target(q, kv, indices, lse, SCALE).to(out.dtype)], 1)

    compiled = testing.compiled(attend)
    for queries, stance in ((3, "default"), (4, "fail_on_recompile")):
        *inputs, indices = make_inputs(queries, keys=7 * queries, picks=3 * queries)
        grad = torch.randn_like(attend(*inputs, indices))
        with torch.compiler.set_stance(stance):
            assert_same_bits(*(output_and_grads(partial(f, indices=indices), inputs, grad) for f in (compiled, attend)))
    leaves = [x.nan_to_num().requires_grad_() for x in (*inputs, inputs[0][0, :, 0])]
    assert set(torch.library.opcheck(ops.FORWARD.op, (*leaves, indices.abs() % 9, 0.3, 32)).values()) == {"SUCCESS"}


def test_autocast_and_checkpointing(make_inputs, device):
    *inputs, indices = make_inputs(picks=9)
    grad = torch.randn_like(inputs[0][..., :32])
    expected = output_and_grads(partial(small, indices=indices), inputs, grad)
    leaves = [x.float().requires_grad_() for x in inputs]
    with torch.autocast(device.type, torch.float16):
        out = checkpoint(small, *leaves, indices, use_reentrant=False)
    out.backward(grad)
    assert_same_bits([out, *(x.grad.half() for x in leaves)], expected)


@pytest.mark.parametrize(("mode", "reason"), [(transforms.jvp, "forward-mode"), (transforms.grad_of_grad, "second")])
def test_other_derivatives_are_refused(device, mode, reason):
    def attend(x, backend):
        indices = torch.tensor([[0, 1], [1, -1]], device=device)
        return sparse_attention(x, x[0], indices, SCALE, value_size=4, backend=backend)

    transforms.assert_refused(mode, attend, torch.randn(2, 2, 4, device=device).half(), f"no {reason} derivative")


@pytest.mark.gpu
@pytest.mark.reruns
@pytest.mark.parametrize(("queries", "heads"), [(1, 64), (300, 128), (40, 16)])
def test_full_size_reruns_graphs_and_side_streams(make_inputs, queries, heads):
    q, kv, indices = make_inputs(queries + 1, heads, 576, 8192, 2048, torch.bfloat16)
    sparse = partial(sparse_attention, indices=indices, scale=SCALE)
    last = reference.sparse_attention(q[-9:].double(), kv.double(), indices[-9:], SCALE)
    assert_close(sparse(q, kv)[-9:], last)
    check_gradients(q[-9:], kv, indices[-9:], value_size=512)
    check_forward(q[-9:], cache := fp8_cache(kv), indices[-9:])

    def step(q, kv):
        return output_and_grads(sparse, (q, kv), q[..., :512]), sparse(q, cache)

    graph, results = testing.captured(lambda: step(q, kv))
    indices[:, 1000:] = -1
    for _ in range(20):
        graph.replay()
        assert_same_bits(results, step(q, kv))
    assert_same_bits(testing.on_side_stream(step, q, kv), results)


@pytest.mark.gpu
def test_a_result_of_more_than_2_to_the_31_elements(make_inputs, launched):
    q, kv, indices = make_inputs(2, 128, 576, picks=40, dtype=torch.bfloat16)
    out = sparse_attention(q[:1].expand(33000, -1, -1), kv, indices[:1].expand(33000, -1), SCALE)
    assert_close(out[-1:], reference.sparse_attention(q[:1].double(), kv.double(), indices[:1], SCALE))
    assert ("forward_kernel_sm90" in launched) == device_info(q.device).is_hopper
