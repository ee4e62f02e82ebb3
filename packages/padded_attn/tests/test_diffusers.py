"""The diffusers backend gives the same results as "native", or refuses."""

import copy
import inspect
from functools import partial

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import watch_launches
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


def test_qwen_image_with_prompts_of_different_lengths(device, make_mask, monkeypatch):
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2, attention_head_dim=32, num_attention_heads=2, joint_attention_dim=16, axes_dims_rope=(8, 12, 12)
    ).to(device)
    image, text = (torch.randn(2, *shape, device=device, requires_grad=True) for shape in ((16, 64), (10, 16)))
    mask, grad = make_mask(10, [(0, 3)], [(0, 8)]), torch.randn_like(image)
    launched = []
    watch_launches(launched.append, monkeypatch)

    def run(backend):
        model.set_attention_backend(backend)
        out = model(image, text, mask, torch.full((2,), 0.5, device=device), [[(1, 4, 4)]] * 2).sample
        attention = model.transformer_blocks[0].attn
        return out, *torch.autograd.grad(out, (image, text, attention.to_q.weight, attention.add_k_proj.weight), grad)

    for got, wanted in zip(run(register()), run("native"), strict=True):
        assert_close(got, wanted, rms=1e-4)
    assert launched.count("forward_kernel") == 2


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


def test_is_causal_aligns_the_first_tokens(ours, make_inputs):
    inputs = make_inputs(batch=2, keys=12, queries=5, sizes=(32, 32), dtype=torch.float32)
    options = {"is_causal": True, "enable_gqa": True}
    assert_close(ours(*inputs, **options), native(*inputs, **options), rms=1e-5)


def test_return_lse(ours, inputs):
    _, lse = ours(*inputs, scale=0.3, attention_kwargs={"return_lse": True})
    assert_close(lse, (0.3 * torch.einsum("bihd,bjhd->bihj", *inputs[:2]).double()).logsumexp(-1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "dropout"),
        ({"attn_mask": torch.zeros(2, 12)}, NotImplementedError, "no additive mask"),
        ({"attn_mask": torch.ones(12, 12, dtype=torch.bool)}, NotImplementedError, "between heads or queries"),
        ({"attn_mask": torch.ones(2, 1, 12, dtype=torch.bool)}, NotImplementedError, "between heads or queries"),
        ({"attn_mask": torch.ones(2, 11, dtype=torch.bool)}, ValueError, r"attn_mask must be \[2, 12\]"),
        ({"attention_kwargs": {"window_size": (4, 4)}}, NotImplementedError, "window_size"),
        ({"attention_kwargs": {"softcap": 30.0}}, NotImplementedError, "softcap"),
        ({"attention_kwargs": {"return_attn_probs": True}}, NotImplementedError, "return_attn_probs"),
    ],
)
def test_refusals(ours, inputs, options, error, message):
    with pytest.raises(error, match=message):
        ours(*inputs, **options)


def test_is_causal_with_more_queries_than_keys_is_refused(ours, make_inputs):
    with pytest.raises(NotImplementedError, match="got 12 and 5"):
        ours(*make_inputs(keys=5, queries=12), is_causal=True)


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
