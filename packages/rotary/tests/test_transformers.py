"""A patched model runs the kernel and gives the same results, and what differs from the kernel is left alone."""

import copy
import functools
import sys

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, recorded_preparations
from rotary.integrations._probe import identify
from rotary.integrations._rotation import Rotation
from rotary.integrations.transformers import Patch, patch

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
# Large weights make attention sharp, so that a wrong rotation shows.
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
LATENT = {"num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
FAMILIES = {
    "Llama": GROUPED,
    "Qwen3": GROUPED,
    "GPTNeoX": {},
    "Phi": {},
    "Cohere": {"num_key_value_heads": 1},
    "Glm": GROUPED,
    "GptOss": GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
    "DeepseekV3": LATENT,
    "NanoChat": {"num_key_value_heads": 1},
}


@pytest.fixture
def small(device):
    def make(family="Llama", **changes):
        config = getattr(transformers, f"{family}Config")(**SMALL | FAMILIES.get(family, {}) | changes)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)

    return make


@pytest.fixture
def tokens(device):
    return torch.randint(1, 50, (2, 7), device=device)


def assert_same_logits(actual, expected, dtype):
    if actual.is_cuda:  # cuBLAS may sum in another order when its operands' strides differ.
        assert_close(actual, expected, rms=TOLERANCE[dtype])
    else:
        assert_same_bits(actual, expected)


def train_step(model, tokens):
    out = model(tokens, labels=tokens)
    weights = [x for name, x in model.named_parameters() if "layers" in name and x.ndim == 2]
    return [out.logits, *torch.autograd.grad(out.loss, weights)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(small, tokens, launched, family, dtype):
    model = small(family).to(dtype)
    expected = train_step(model, tokens)
    change = patch(model)
    assert len(change.patched) == 1 and not change.left_alone
    actual = train_step(model, tokens)
    assert len(launched) == 2
    assert_same_logits(actual[0], expected[0], dtype)
    for got, wanted in zip(actual[1:], expected[1:], strict=True):
        assert_close(got, wanted, rms=TOLERANCE[dtype])


@pytest.mark.parametrize("head_axis", [1, 2])
def test_a_repeated_call_makes_no_views_and_any_gradient_flows(device, head_axis):
    original = transformers.models.llama.modeling_llama.apply_rotary_pos_emb
    ours = Rotation("layer", Patch(), original, {(True, axis): identify(original, (True, axis)) for axis in (1, 2)})
    # With as many heads as tokens, only the head axis tells the two calls apart.
    q, k = (torch.randn(2, 3, 3, 8, device=device, requires_grad=True) for _ in range(2))
    tables, grads = torch.randn(2, 2, 3, 8, device=device), torch.randn(2, 2, *q.shape, device=device).unbind()

    def step(function, axis):
        outputs = function(q, k, *tables, unsqueeze_dim=axis)
        plain = torch.autograd.grad(outputs, (q, k), [grad[0] for grad in grads], retain_graph=True)
        return outputs, plain, torch.autograd.grad(outputs, (q, k), grads, is_grads_batched=True)

    for axis in (3 - head_axis, head_axis):
        assert_same_bits(step(ours, axis), step(original, axis))
    with recorded_preparations() as prepared:
        (q_out, k_out), *_ = step(ours, head_axis)
    assert not prepared and q_out.grad_fn is k_out.grad_fn
    assert q_out.grad_fn.next_functions[0][0].variable is q


@pytest.mark.parametrize("family", ["Llama", "Cohere"])
@torch.no_grad()
def test_autocast(small, tokens, launched, family):
    model = small(family)
    with torch.autocast(tokens.device.type, torch.bfloat16):
        expected = model(tokens).logits
        patch(model)
        assert_same_logits(model(tokens).logits, expected, torch.bfloat16)
    assert launched


@torch.no_grad()
def test_only_this_model_changes_and_undo_restores_it(small, tokens, launched):
    model, other = small(num_hidden_layers=2), small()
    with patch(model) as change:
        assert str(change).startswith("Patched model.layers.0.self_attn and 1 more: apply_rotary_pos_emb pairs halves")
        assert set(patch(model).left_alone.values()) == {"it is already patched"}
        other(tokens)
        assert not launched
        copy.deepcopy(model)(tokens)
        assert len(launched) == 2
    change.undo()
    model(tokens)
    assert len(launched) == 2 and "forward" not in vars(model.model.layers[0].self_attn)


@torch.no_grad()
def test_wrappers_around_forward_survive(small, tokens, launched):
    model = small()
    layer, change = model.model.layers[0].self_attn, patch(model)
    wrapper = layer.forward = functools.partial(layer.forward)
    change.undo()
    model(tokens)
    assert layer.forward is wrapper and not launched
    assert "wrapped" in patch(model).left_alone["model.layers.0.self_attn"]


@torch.no_grad()
def test_a_layer_hooked_as_accelerate_does(small, tokens, launched):
    model = small()
    layer = model.model.layers[0].self_attn
    layer._hf_hook, layer._old_forward = object(), layer.forward
    layer.forward = lambda *arguments, **options: layer._old_forward(*arguments, **options)
    with patch(model):
        model(tokens)
    model(tokens)
    assert len(launched) == 1


@pytest.mark.parametrize("family", ["Llama", "DeepseekV3"])
@torch.no_grad()
def test_compile_runs_the_kernel(small, tokens, launched, family):
    model = small(family)
    expected = model(tokens, use_cache=False).logits
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    assert_same_logits(compiled(tokens, use_cache=False).logits, expected, torch.float32)
    assert launched
    model(tokens)  # This adds to the report's `ran`.
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(tokens, use_cache=False)


@pytest.mark.parametrize("fuse_norm", [False, True])
@torch.no_grad()
def test_compiled_layers_share_a_graph(small, tokens, launched, fuse_norm):
    model, graphs = small("Qwen3", num_hidden_layers=3), []
    expected, change = model(tokens, use_cache=False).logits, patch(model, fuse_norm=fuse_norm)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_close(model(tokens, use_cache=False).logits, expected, rms=1e-5)
    assert (len(graphs), len(launched)) == (1, 3)

    wrapped = model.model.layers[1].self_attn
    wrapped.forward = functools.partial(wrapped.forward)
    change.undo()
    assert_same_logits(model(tokens, use_cache=False).logits, expected, torch.float32)
    assert len(launched) == 3


def layers_that_launch(model, launched, *inputs, **options):
    """Runs a forward pass, and returns its output and the names of the attention layers that launched the kernel."""
    names, hooks = set(), []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Attention"):
            hooks.append(module.register_forward_pre_hook(lambda *_: launched.clear()))
            hooks.append(module.register_forward_hook(lambda *_, name=name: names.add(name) if launched else None))
    with torch.no_grad():
        output = model(*inputs, **options)[0]
    for hook in hooks:
        hook.remove()
    return output, names


LOCAL_THEN_GLOBAL = GROUPED | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}


@pytest.mark.parametrize(
    ("family", "changes", "rotating", "decided_by_inputs"),
    [
        ("DeepseekV3", {"rope_interleave": True}, [0, 1], False),
        ("DeepseekV3", {"rope_interleave": False}, [0, 1], False),
        ("DeepseekV3", {"rope_interleave": None}, [0, 1], False),
        ("SmolLM3", GROUPED | {"no_rope_layers": [0, 1]}, [1], False),
        ("Cohere2", LOCAL_THEN_GLOBAL, [0], False),
        ("Exaone4", LOCAL_THEN_GLOBAL, [0], False),
        ("Falcon", {"alibi": False}, [0, 1], True),
        ("Falcon", {"alibi": True}, [], True),
        ("GraniteSWA", LOCAL_THEN_GLOBAL | {"layer_rope_theta": [1e4, 0]}, [0], True),
    ],
)
def test_the_report_agrees_with_a_forward_pass(small, tokens, launched, family, changes, rotating, decided_by_inputs):
    model = small(family, num_hidden_layers=2, **changes).eval()
    layers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Attention")]
    expected, _ = layers_that_launch(model, launched, tokens)
    change = patch(model)
    actual, launching = layers_that_launch(model, launched, tokens)
    assert set(change.patched) == (set(layers) if decided_by_inputs else launching)
    assert launching == change.ran == {layers[index] for index in rotating}
    assert list(change.conditional) == (layers if decided_by_inputs else [])
    assert sorted([*change.patched, *change.left_alone]) == layers
    assert_same_logits(actual, expected, torch.float32)


@pytest.mark.parametrize("interleave", [True, False])
def test_only_the_function_that_a_flag_chooses_counts(small, tokens, launched, monkeypatch, interleave):
    model = small("DeepseekV3", rope_interleave=interleave)
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "apply_rotary_pos_emb_interleave", lambda q, k, cos, sin: (q, k))
    change = patch(model)
    assert set(change.patched) == layers_that_launch(model, launched, tokens)[1]
    assert ("apply_rotary_pos_emb_interleave did not match" in str(change)) == interleave


def test_fewer_queries_than_keys(device, launched):
    config = transformers.MuseGlimmerAssistantConfig(**SMALL | GROUPED, target_layer_ids=[0])
    model = transformers.AutoModel.from_config(config).to(device)
    change = patch(model)
    noise, context = torch.randn(2, 1, 3, 64, device=device)
    _, launching = layers_that_launch(model, launched, noise_embeds=noise, context_hidden_states=context)
    assert launching == change.ran == set()
    assert str(change).startswith("May not run the kernel in layers.0.self_attn: it does only if there are as many")


@pytest.mark.parametrize("place", ["cpu", torch.float64])
def test_a_model_that_has_yet_to_be_moved(small, tokens, launched, monkeypatch, place):
    model = small().to(place)
    with monkeypatch.context() as without_interpreter:
        if place == "cpu":
            without_interpreter.delenv("TRITON_INTERPRET", raising=False)
        change = patch(model)
        assert not layers_that_launch(model, launched, tokens.to(model.device))[1]
    assert str(change).startswith("May not run the kernel") and change.patched.keys() == change.conditional.keys()
    model.to(tokens.device, torch.float32)
    assert set(change.conditional) == layers_that_launch(model, launched, tokens)[1] == {"model.layers.0.self_attn"}


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("return rotate(q, k, cos, sin, unsqueeze_dim=self.axis)", "patched"),
        ("return (q, k) if self.off else rotate(q, k, cos, sin)", "patched"),
        ("if self.off and q.ndim: return rotate(q, k, cos, sin)", "left_alone"),
        ("return rotate(q, k, cos, sin, 1)", "patched"),
        ("return rotate(q, k, sin=sin, cos=cos)", "patched"),
        ("return rotate(q, k, *(cos, sin))", "conditional"),
        ("if self.training: return rotate(q, k, cos, sin)", "conditional"),
        ("if self.children(): return rotate(q, k, cos, sin)", "conditional"),
        ("if cos is None: return q, k\n    return rotate(q, k, cos, sin)", "conditional"),
        ("for _ in q: rotate(q, k, cos, sin)", "conditional"),
        ("chosen = rotate\n    return chosen(q, k, cos, sin)", "conditional"),
        ("return rotate(q, k, cos, sin)  # no source", "conditional"),
    ],
)
def test_forwards_in_other_styles(device, launched, tmp_path, body, verdict):
    file = tmp_path / "layer.py"
    source = f"def forward(self, q, k, cos, sin):\n    {body}\n".replace("rotate", "apply_rope")
    if "no source" not in body:
        file.write_text(source)
    scope = {"apply_rope": transformers.models.llama.modeling_llama.apply_rotary_pos_emb}
    exec(compile(source, file, "exec"), scope)
    layer = type("Layer", (torch.nn.Module,), {"forward": scope["forward"], "axis": 1, "off": None})()
    change = patch(layer)
    layer(*torch.randn(2, 1, 2, 3, 8, device=device), *torch.randn(2, 1, 3, 8, device=device))
    assert list(getattr(change, verdict)) == ["Layer"]
    assert bool(launched) == (verdict != "left_alone")


@torch.no_grad()
def test_results_suit_fused_attention_when_features_are_strided(small, tokens, launched, monkeypatch):
    model = small("Zaya", **GROUPED, num_experts=2, moe_intermediate_size=16, experts_implementation="eager")
    model.set_attn_implementation("sdpa")
    strides, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, *others, **options):
        strides.append((q.stride(-1), k.stride(-1)))
        return attend(q, k, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    expected = model(tokens, use_cache=False).logits
    patch(model)
    assert_same_logits(model(tokens, use_cache=False).logits, expected, torch.float32)
    assert launched and strides == [(1, 1)] * 2


def test_a_rotation_in_a_method_is_left_alone(small):
    change = patch(small("RoFormer", is_decoder=True))
    assert not change.patched and "rotates in a method" in str(change)


def test_a_changed_function_is_noticed(small, monkeypatch):
    model = small()
    source = sys.modules[type(model).__module__]
    original = source.apply_rotary_pos_emb
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, cos, sin: original(q, k, cos, 2 * sin))
    assert list(patch(model).left_alone) == ["model.layers.0.self_attn"]


def test_trainable_angles_keep_their_gradient(small, device):
    layer = small().model.layers[0].self_attn
    patch(layer)
    tables = torch.randn(2, 1, 7, 32, device=device, requires_grad=True)
    layer(torch.randn(1, 7, 64, device=device), tuple(tables), None)[0].sum().backward()
    assert tables.grad.any()


def test_pretrained_model(device, launched):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {str(error).splitlines()[0]}")
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    generate = functools.partial(model.generate, **prompt, max_new_tokens=2, do_sample=False)
    text = generate()
    with patch(model):
        assert generate().equal(text) and "Paris" in tokenizer.decode(text[0])
    assert len(launched) == 30 * 2

    del model.model.layers[4:]  # The interpreter is slow.
    step = train_step(model, prompt.input_ids)
    patch(model)
    for got, wanted in zip(train_step(model, prompt.input_ids), step, strict=True):
        assert_close(got, wanted, rms=1e-5)
    assert len(launched) == 30 * 2 + 4 * 2
