"""`patch(model, fuse_norm=True)` computes a norm in the kernel only where nothing else needs its result."""

import copy
import functools

import pytest
import torch

from kernel_shared import assert_close
from rotary.integrations.transformers import patch

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "rms_norm_eps": 0.1}
SMALL |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def with_random_norms(model):
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


def small(family, device):
    config = getattr(transformers, f"{family}Config")(**SMALL)
    return with_random_norms(transformers.AutoModel.from_config(config, attn_implementation="eager")).to(device)


def train_step(model):
    out = model(torch.arange(1, 15, device=model.device).view(2, 7), use_cache=False).last_hidden_state
    weights = [x for name, x in model.named_parameters() if "self_attn" in name]
    return [out, *torch.autograd.grad(out, weights, torch.arange(out.numel()).view_as(out).cos().to(out))]


def assert_all_close(actual, expected, rms=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, rms=rms)


@pytest.mark.parametrize(("family", "is_fused"), [("Qwen3", True), ("Gemma3Text", True), ("Olmo2", False)])
def test_outputs_and_gradients(device, launched, family, is_fused):
    model = small(family, device)
    expected = train_step(model)
    with patch(model, fuse_norm=True) as change:
        assert_all_close(train_step(model), expected)
    assert launched == ["rotate_kernel", *(["norm_backward_kernel"] * 2 if is_fused else ["rotate_kernel"])]
    assert change.fused == (change.ran if is_fused else set())
    assert ("may take in self.k_norm, self.q_norm" in str(change)) == is_fused


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_about_as_near_to_float32_as_the_model_is(device, autocast):
    model = small("Qwen3", device).bfloat16().float()
    exact = train_step(model)

    def error():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            results = train_step(model if autocast else model.bfloat16())
        return sum((got - wanted).norm() / wanted.norm() for got, wanted in zip(results, exact, strict=True))

    own_error, change = error(), patch(model, fuse_norm=True)
    assert error() < 1.5 * own_error and change.fused


def test_compile_and_deep_copies(device, launched):
    model = small("Gemma3Text", device)
    expected = train_step(model)
    patch(model, fuse_norm=True)
    torch.compiler.reset()
    assert_all_close(train_step(torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)), expected)
    assert launched.count("norm_backward_kernel") == 2


def test_a_hooked_norm_is_called(device):
    model = small("Qwen3", device)
    change = patch(model, fuse_norm=True)
    model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, __, result: 2 * result)
    actual = train_step(model)
    change.undo()
    assert_all_close(actual, train_step(model))
    assert change.ran and not change.fused


def test_a_hook_before_the_backward_pass_of_a_norm_is_called(device):
    model = small("Qwen3", device)
    model.layers[0].self_attn.k_norm.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))
    expected = train_step(model)
    patch(model, fuse_norm=True)
    assert_all_close(train_step(model), expected)


def test_a_norm_whose_weight_is_sharded_away_is_not_guessed(device):
    """Between steps, FSDP and ZeRO leave an empty weight on some ranks."""
    model = small("Gemma3Text", device)
    expected, layer = train_step(model), model.layers[0].self_attn
    weights = {x: x.data for x in (layer.q_norm.weight, layer.k_norm.weight)}
    for weight in weights:
        weight.data = weight.new_empty(0)
    patch(model, fuse_norm=True)
    for weight, data in weights.items():
        weight.data = data
    assert_all_close(train_step(model), expected)


def test_undo_beneath_a_wrapper(device, launched):
    model = small("Qwen3", device)
    expected, layer, change = train_step(model), model.layers[0].self_attn, patch(model, fuse_norm=True)
    layer.forward = functools.partial(layer.forward)
    change.undo()
    assert_all_close(train_step(model), expected)
    assert not launched


ROTATE = "q, k = apply_rope(q, k, cos, sin)"
NORMS = "q, k = self.norm(q), self.norm(k)"


@pytest.mark.parametrize(
    ("lines", "is_fused"),
    [
        ([NORMS, ROTATE], True),
        (["q, k = apply_rope(self.norm(q), k=self.norm(k), cos=cos, sin=sin)"], True),
        ([NORMS, f"if cos is None: {ROTATE}"], False),
        ([NORMS, "kept = q", ROTATE, "q = q + kept"], False),
        ([NORMS, "q.mul_(2)", ROTATE], False),
        ([NORMS, "q *= 2", ROTATE], False),
        (["x = q.clone()", "q, k = self.norm(x), self.norm(k)", "x.sigmoid_()", ROTATE], False),
        (["x = q.clone()", "q, k = self.norm(x), self.norm(k)", "x[..., 0] = 9", ROTATE], False),
        (["x = q.clone()", "q, k = self.norm(x), self.norm(k)", "x += 1", ROTATE], False),
        (["x = q.clone()", "q, k = self.norm(x), self.norm(k)", "torch.exp(cos[0, 0], out=x[0, 0, 0])", ROTATE], False),
        ([NORMS, "with torch.no_grad(): self.peak = q.amax()", ROTATE], False),
        (["q = q.clone().mul_(2)", NORMS, ROTATE, "k[..., 0] = 9"], True),
        ([NORMS, "q, k = q.transpose(2, 3), k.transpose(-1, 2)", ROTATE], False),
        ([NORMS, "q = torch.cat([q, k], 1)", ROTATE], False),
        (["q, k = self.norm(q), self.other_eps(k)", ROTATE], False),
        (["q, k = self.layer_norm(q), self.layer_norm(k)", ROTATE], False),
        (["q = self.norm(q)", ROTATE], False),
        ([ROTATE, NORMS], False),
    ],
)
def test_forwards_in_other_styles(device, tmp_path, lines, is_fused):
    file = tmp_path / "layer.py"
    file.write_text("\n    ".join(["def forward(self, q, k, cos, sin):", *lines, "return q, k\n"]))
    scope = {"apply_rope": transformers.models.llama.modeling_llama.apply_rotary_pos_emb, "torch": torch}
    exec(compile(file.read_text(), file, "exec"), scope)
    layer = type("Layer", (torch.nn.Module,), {"forward": scope["forward"]})()
    layer.norm, layer.other_eps = torch.nn.RMSNorm(8, 0.1), torch.nn.RMSNorm(8, 0.5)
    layer.layer_norm = torch.nn.LayerNorm(8, bias=False)
    inputs = (*torch.randn(2, 1, 2, 8, 8, device=device), *torch.randn(2, 1, 8, 8, device=device))
    expected = with_random_norms(layer).to(device)(*inputs)
    change = patch(layer, fuse_norm=True)
    actual = layer(*inputs)
    assert_all_close(actual, expected)
    assert [x.requires_grad for x in actual] == [x.requires_grad for x in expected]
    assert change.patched and bool(change.fused) == is_fused


def test_refusals():
    with pytest.raises(TypeError, match="fuse_norm must be a bool"):
        patch(torch.nn.Identity(), fuse_norm="yes")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("Qwen3")
