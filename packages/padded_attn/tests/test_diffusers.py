"""The diffusers backend gives the same results as "native", or refuses."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from kernel_shared import assert_close, testing
from kernel_shared.testing import output_and_grads
from padded_attn.integrations._sdpa_conventions import as_mask_or_bias
from padded_attn.integrations.diffusers import register

diffusers = pytest.importorskip("diffusers")
dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
REGISTRY = dispatch._AttentionBackendRegistry
native = partial(dispatch.dispatch_attention_fn, backend="native")


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for name in ("_backends", "_constraints", "_supported_arg_names", "_supports_context_parallel", "_active_backend"):
        monkeypatch.setattr(REGISTRY, name, copy.copy(getattr(REGISTRY, name)))


@pytest.fixture
def ours():
    return partial(dispatch.dispatch_attention_fn, backend=register())


@pytest.fixture
def inputs(make_inputs):
    return make_inputs(batch=2, keys=12, heads=(2, 2), sizes=(32, 32), dtype=torch.float32)


@pytest.fixture
def randn(device):
    return partial(torch.randn, device=device, requires_grad=True)


@pytest.fixture
def check_model(device, launched):
    def check(model, forward, inputs, calls):
        """Compare the output and the inputs' gradients with "native"'s, and count the calls of the kernel."""
        model.to(device)

        def run(backend):
            model.set_attention_backend(backend)
            out = forward(*inputs).sample
            return out, *torch.autograd.grad(out, inputs, torch.arange(out.numel(), device=device).cos().view_as(out))

        for got, wanted in zip(run(register()), run("native"), strict=True):
            assert_close(got, wanted, rms=1e-4)
        assert launched.count("forward_kernel") == calls

    return check


def assert_as_native(ours, inputs, mask=None, native_mask=None, **options):
    """Compare the output and the gradients, a float mask's included, with "native"'s in float64."""
    if mask is not None and mask.is_floating_point():
        inputs = [*inputs, mask]
    elif mask is not None:
        options["attn_mask"] = mask
    theirs = options if native_mask is None else options | {"attn_mask": native_mask}
    grad = torch.randn_like(inputs[0])
    expected = output_and_grads(partial(native, **theirs), [x.double() for x in inputs], grad)
    for got, wanted in zip(output_and_grads(partial(ours, **options), inputs, grad), expected, strict=True):
        assert_close(got, wanted)


def test_qwen_image_with_prompts_of_different_lengths(check_model, randn, make_mask, device):
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2, attention_head_dim=32, num_attention_heads=2, joint_attention_dim=16, axes_dims_rope=(8, 12, 12)
    )
    others = make_mask(10, [(0, 3)], [(0, 8)]), torch.full((2,), 0.5, device=device), [[(1, 4, 4)]] * 2
    attention = model.to(device).transformer_blocks[0].attn
    inputs = randn(2, 16, 64), randn(2, 10, 16), attention.to_q.weight, attention.add_k_proj.weight
    check_model(model, lambda image, text, *_: model(image, text, *others), inputs, calls=2)


def test_ltx_video_with_its_additive_mask(check_model, randn, make_mask, device):
    model = diffusers.LTXVideoTransformer3DModel(
        4, 4, num_attention_heads=2, attention_head_dim=16, cross_attention_dim=32, num_layers=1, caption_channels=16
    )
    others = {"timestep": torch.full((2,), 500, device=device), "num_frames": 2, "height": 2, "width": 3}
    forward = partial(model, encoder_attention_mask=make_mask(10, [(0, 3)], [(0, 8)]), **others)
    check_model(model, forward, (randn(2, 12, 4), randn(2, 10, 16)), calls=2)


def test_ace_step_past_its_window(check_model, randn, device):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "audio_acoustic_hidden_dim": 4}
    model = diffusers.AceStepTransformer1DModel(32, 32, 1, in_channels=12, sliding_window=3, **sizes)
    time = torch.full((2,), 0.5, device=device)
    inputs = randn(2, 24, 4), randn(2, 5, 32), randn(2, 24, 8)
    check_model(model, lambda audio, *others: model(audio, time, time, *others), inputs, calls=2)


def test_chroma_with_its_dense_mask_of_ones_and_zeros(check_model, randn, make_mask, device):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"approximator_num_channels": 8, "approximator_hidden_dim": 16, "approximator_layers": 1}
    model = diffusers.ChromaTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, **sizes)
    others = {"img_ids": torch.rand(9, 3, device=device), "txt_ids": torch.zeros(5, 3, device=device)}
    others["attention_mask"] = make_mask(14, [(0, 2), (5, 14)], [(0, 14)]).float()
    forward = partial(model, timestep=torch.full((2,), 0.5, device=device), **others)
    check_model(model, forward, (randn(2, 9, 4), randn(2, 5, 16)), calls=2)


def test_sd3_never_reaches_a_backend(check_model, randn, device):
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    model = diffusers.SD3Transformer2DModel(4, num_layers=1, attention_head_dim=16, num_attention_heads=2, **sizes)
    forward = partial(model, timestep=torch.full((1,), 500, device=device))
    check_model(model, forward, (randn(1, 16, 4, 4), randn(1, 5, 16), randn(1, 8)), calls=0)


def test_mmaudio_keeps_its_wide_heads_when_native_is_replaced(device):
    from diffusers.models.autoencoders.autoencoder_mmaudio import MMAudioAttnBlock1D

    block = MMAudioAttnBlock1D(264).to(device)
    audio = torch.randn(2, 264, 6, device=device)
    expected = block(audio)
    register("native")
    with pytest.warns(UserWarning, match="heads wider than 256"):
        assert_close(block(audio), expected)


def test_wide_heads_keep_their_options(ours, make_inputs, make_mask):
    inputs = make_inputs(batch=2, keys=12, sizes=(264, 264), dtype=torch.float32)
    with pytest.warns(UserWarning, match="heads wider than 256"):
        assert_as_native(ours, inputs, make_mask(12, [(0, 3)], [(2, 9)]), scale=0.03, enable_gqa=True)
        assert_as_native(ours, inputs, is_causal=True, enable_gqa=True)
    with pytest.raises(ValueError, match="head size"):
        ours(*inputs, attention_kwargs={"softcap": 30.0})


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda mask: mask, id="2-D"),
        pytest.param(lambda mask: mask[:1], id="2-D, one for all"),
        pytest.param(lambda mask: mask[:1, None, None], id="4-D, one for all"),
        pytest.param(lambda mask: mask[:, None, None].expand(2, 2, 12, 12), id="expanded"),
    ],
)
def test_forms_of_a_key_mask(ours, inputs, make_mask, form):
    mask = form(make_mask(12, [(0, 3), (6, 12)], [(2, 9)]))
    assert_close(ours(*inputs, mask, scale=0.3), native(*inputs, mask, scale=0.3), rms=1e-5)
    assert as_mask_or_bias("mask", mask, *inputs[:2])[1] is None


@pytest.mark.parametrize("shape", [(2, 12), (12, 12), (2, 1, 12), (2, 1, 12, 1), (2, 2, 12, 12)], ids=str)
@pytest.mark.parametrize("additive", [False, True])
def test_other_masks(ours, inputs, device, shape, additive):
    mask = torch.randn(shape, device=device)
    if shape[-1] == 1 and additive:
        mask = mask.expand(2, 1, 12, 12)  # Summed over a row, the gradient would be only rounding.
    assert_as_native(ours, inputs, mask if additive else mask > -0.5)


def test_a_dense_mask_of_integers(ours, inputs, device):
    mask = torch.randint(3, (2, 1, 12, 12), device=device)
    assert_as_native(ours, inputs, mask, native_mask=mask != 0)


@pytest.mark.parametrize("queries", [5, 12, 17])
@pytest.mark.parametrize("rows", [None, "one", "all"])
def test_is_causal_aligns_the_first_tokens(ours, make_inputs, device, queries, rows):
    inputs = make_inputs(batch=2, keys=12, queries=queries, sizes=(32, 32), dtype=torch.float32)
    visible, mask = torch.ones(queries, 12, dtype=torch.bool, device=device).tril(), None
    if rows:
        mask = torch.rand(2, 1, 1 if rows == "one" else queries, 12, device=device) > 0.3
    expected = native(*(x.double() for x in inputs), visible if mask is None else visible & mask, enable_gqa=True)
    assert_close(ours(*inputs, mask, is_causal=True, enable_gqa=True), expected)


def test_window_size(ours, inputs, device):
    band = torch.ones(12, 12, dtype=torch.bool, device=device).triu(-3).tril(1)
    assert_as_native(ours, inputs, native_mask=band, attention_kwargs={"window_size": (3, 1)})


def test_softcap(ours, inputs):
    q, k, v = (x.double().transpose(1, 2) for x in inputs)
    expected = (2 * (0.3 * q @ k.mT / 2).tanh()).softmax(-1) @ v
    assert_close(ours(*inputs, scale=0.3, attention_kwargs={"softcap": 2.0}), expected.transpose(1, 2))


def test_dropout(ours, inputs, device):
    # With these values the output is the weights themselves.
    inputs[2] = torch.eye(12, device=device)[:, None].expand(2, 12, 2, 12)
    weights = ours(*inputs, dropout_p=0.25)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.08)
    assert_close(weights, native(*(x.double() for x in inputs)) * (weights != 0) / 0.75)


@pytest.mark.parametrize("queries", [5, 17])
def test_compile(make_inputs, device, queries):
    backend = dispatch.AttentionBackendName(register())

    def attend(q, k, v, bias):
        causal = dispatch.dispatch_attention_fn(q, k, v, bias, is_causal=True, backend=backend)
        options = {"window_size": (3, -1), "softcap": 2.0}
        return causal + dispatch.dispatch_attention_fn(
            q, k, v, bias[:, 0, 0] > 0, attention_kwargs=options, backend=backend
        )

    inputs = make_inputs(batch=2, keys=12, queries=queries, sizes=(32, 32), dtype=torch.float32)
    inputs.append(torch.randn(2, 1, queries, 12, device=device))
    assert_close(testing.compiled(attend)(*inputs), attend(*inputs))


def test_return_lse(ours, inputs):
    _, lse = ours(*inputs, scale=0.3, attention_kwargs={"return_lse": True})
    assert_close(lse, (0.3 * torch.einsum("bihd,bjhd->bihj", *inputs[:2]).double()).logsumexp(-1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attn_mask": torch.ones(2, 11, dtype=torch.bool)}, ValueError, r"attn_mask must be \[2, 12\]"),
        ({"attention_kwargs": {"window_size": 4}}, TypeError, "window_size"),
        ({"attention_kwargs": {"return_attn_probs": True}}, NotImplementedError, "return_attn_probs"),
    ],
)
def test_refusals(ours, inputs, device, options, error, message):
    options = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    with pytest.raises(error, match=message):
        ours(*inputs, **options)


def test_a_block_mask_is_refused(ours, inputs, device):
    with pytest.raises(NotImplementedError, match="BlockMask needs the backend 'flex'"):
        ours(*inputs, create_block_mask(lambda _b, _h, i, j: i >= j, None, None, 12, 12, device=device))


def test_two_alignments_at_once_are_refused(ours, make_inputs):
    with pytest.raises(NotImplementedError, match="got 12 and 5"):
        ours(*make_inputs(keys=5, queries=12), is_causal=True, attention_kwargs={"window_size": (3, 0)})


def test_context_parallelism_is_refused(ours, inputs):
    assert not REGISTRY._is_context_parallel_available(dispatch.AttentionBackendName(register()))
    config = diffusers.ParallelConfig(context_parallel_config=diffusers.ContextParallelConfig(ulysses_degree=2))
    with pytest.raises(NotImplementedError, match="context parallelism"):
        ours(*inputs, parallel_config=config)


def test_no_option_of_another_backend_is_silently_dropped():
    options = set().union(*REGISTRY._supported_arg_names.values())
    assert options <= set(inspect.signature(REGISTRY._backends[register()]).parameters)


def test_only_the_named_backend_is_replaced():
    before = dict(REGISTRY._backends)
    assert register("_native_math") == "_native_math"
    assert [name for name, function in before.items() if REGISTRY._backends[name] is not function] == ["_native_math"]
    with pytest.raises(ValueError, match="replaces must be one of"):
        register("sage")
