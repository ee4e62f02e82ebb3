"""A patched model computes what transformers does.

Our indexer scores in FP8, so a few of its selections differ. Beyond k tokens the two are therefore compared twice: in
the keys that they select, and in their results when transformers is given our keys.
"""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8_index.integrations import _sparse_layer
from fp8_index.integrations.transformers import patch
from kernel_shared import assert_close

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.models.deepseek_v32")

K = 8
FLOAT32 = 2.0**-16
SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 24, "kv_lora_rank": 32, "v_head_dim": 12}
SIZES |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 20, "index_topk": K, "index_head_dim": 32, "index_n_heads": 16}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "deepseek_v32": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 256},
    "glm_moe_dsa": {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}


def build(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for indexer in indexers(model):
        indexer.k_norm.weight.data.uniform_(0.5, 1.5)
        indexer.k_norm.bias.data.normal_(std=0.3)
    return model


def indexers(model):
    return [block.self_attn.indexer for block in model.model.layers if block.self_attn.indexer is not None]


@pytest.fixture(autouse=True)
def _on_the_device(device):
    with device:
        yield


@pytest.fixture(params=FAMILIES)
def model(request, _on_the_device):
    return build(request.param)


@pytest.fixture
def selections(monkeypatch):
    """Gains what each of our indexers selects."""
    select, made = _sparse_layer._select, []
    monkeypatch.setattr(_sparse_layer, "_select", lambda *arguments: made.append(select(*arguments)) or made[-1])
    return made


def replaying(model, selections, overlaps):
    """A copy whose indexers return `selections`. For each query, `overlaps` gains the share that it selects too."""
    model, remaining = copy.deepcopy(model), iter(selections)

    def replace(_indexer, arguments, theirs):
        ours, keys = next(remaining).view(theirs.shape).long(), arguments[3].shape[-1]
        own_key = torch.arange(keys - theirs.shape[1], keys)[:, None]
        is_valid, ours = ours >= 0, ours - keys * torch.arange(len(ours))[:, None, None]
        is_shared = (ours[..., None] == theirs[..., None, :]).any(-1)
        overlaps.append(is_shared[is_valid.all(-1)].float().mean(-1))
        return ours.where(is_valid, own_key)  # A query that has too few keys takes them all, and so its own.

    for indexer in indexers(model):
        indexer.register_forward_hook(replace)
    return model


def batch(form, tokens):
    """A model's arguments, and which tokens are real."""
    arguments, real = {"input_ids": torch.randint(50, (3, tokens))}, torch.ones(3, tokens, dtype=torch.bool)
    if form == "padded":
        real[0, :3] = real[1, -2:] = real[2, 2:4] = False
        arguments |= {"attention_mask": real.long(), "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
    elif form == "packed":
        position_ids = torch.cat([torch.arange(2, 5), torch.arange(1, tokens - 4), torch.arange(2)])
        arguments |= {"position_ids": position_ids[None], "use_cache": False}
    return arguments, real


@torch.no_grad()
@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
def test_logits_of_up_to_k_tokens(model, form):
    arguments, real = batch(form, K)
    expected = model(**arguments).logits
    with patch(model, backend="reference"):
        assert_close(model(**arguments).logits[real], expected[real], rms=FLOAT32)


@torch.no_grad()
@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
def test_logits_beyond_k_tokens(model, selections, monkeypatch, form):
    monkeypatch.setattr(_sparse_layer, "_SCORES_AT_ONCE", 41 * 50)
    (arguments, real), overlaps = batch(form, 41), []
    stock = replaying(model, selections, overlaps)
    with patch(model, backend="reference"):
        logits = model(**arguments).logits
    assert_close(logits[real], stock(**arguments).logits[real], rms=FLOAT32)
    assert torch.cat(overlaps).mean() > 0.95


@torch.no_grad()
def test_an_index_head_size_that_is_not_a_power_of_two(selections):
    model, ids, overlaps = build("deepseek_v32", index_head_dim=48), torch.randint(50, (2, 41)), []
    stock = replaying(model, selections, overlaps)
    with patch(model, backend="reference"):
        logits = model(ids).logits
    assert_close(logits, stock(ids).logits, rms=FLOAT32)
    assert torch.cat(overlaps).mean() > 0.95


@torch.no_grad()
def test_documents_stay_apart_with_a_mask_and_a_cache(model):
    ids, position_ids = torch.randint(50, (1, 12)), torch.arange(12)[None] % 6
    expected = model(ids[:, 6:]).logits
    with patch(model, backend="reference"):
        assert_close(model(ids, torch.ones_like(ids), position_ids).logits[:, 6:], expected, rms=FLOAT32)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_collators_boundaries_keep_documents_apart(model, dtype):
    ids, boundaries = torch.randint(50, (2, K)), torch.tensor([0, 3, 3, K, K + 5, 2 * K], dtype=dtype)
    documents = ids.flatten().split([3, K - 3, 5, K - 5])
    expected = torch.cat([model(document[None]).logits[0] for document in documents])
    with patch(model, backend="reference"):
        assert_close(model(ids, cu_seq_lens_q=boundaries).logits.flatten(0, 1), expected, rms=FLOAT32)


@torch.no_grad()
def test_padding_between_documents_does_not_join_them(model):
    ids, mask = torch.randint(50, (1, 8)), torch.tensor([[1, 1, 1, 0, 1, 1, 1, 1]])
    position_ids = torch.tensor([[2, 3, 4, 1, 2, 3, 4, 5]])
    expected = model(ids[:, 4:], position_ids=position_ids[:, 4:]).logits
    with patch(model, backend="reference"):
        assert_close(model(ids, mask, position_ids).logits[:, 4:], expected, rms=FLOAT32)


@torch.no_grad()
def test_positions_never_hide_cached_tokens(model):
    ids = torch.randint(50, (1, K))

    def resume():
        cache = model(ids[:, :-2]).past_key_values
        return model(ids[:, -2:], position_ids=torch.arange(2)[None], past_key_values=cache).logits

    expected = resume()
    with patch(model, backend="reference"):
        assert_close(resume(), expected, rms=FLOAT32)


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_from_a_cache_that_outgrows_k(model, selections, beams):
    arguments, overlaps = batch("padded", 6)[0], []
    options = {"max_new_tokens": 12, "num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
    arguments = {name: arguments[name][::2] for name in ("input_ids", "attention_mask")} | options
    stock = replaying(model, selections, overlaps)
    with patch(model, backend="reference"):
        ours = model.generate(**arguments)
    theirs = stock.generate(**arguments)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), rms=FLOAT32)
    assert torch.cat(overlaps).mean() > 0.95
    assert ours.past_key_values.layers[0].keys.shape == (2 * beams, 1, 17, 32 + 16)


def training_step(model, arguments, real):
    labels = arguments["input_ids"].where(real & real.roll(1, 1), -100)
    return model.train()(**arguments, labels=labels).loss


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def dense_indexer_loss(stock, selections, real):
    """Hooks `stock`, and returns a list that gains each layer's loss, from its dense attention weights."""
    modeling, losses, remaining = inspect.getmodule(stock), [], iter(selections)
    rotate = getattr(modeling, "apply_rotary_pos_emb", modeling.apply_rotary_pos_emb_interleave)

    def add(layer, _, kwargs, outputs):
        indexer, hidden, keys = layer.indexer, kwargs["hidden_states"].detach(), real.shape[1]
        q = indexer.wq_b(layer.q_a_layernorm(layer.q_a_proj(hidden)).detach()).unflatten(2, (16, 32))
        k = indexer.k_norm(indexer.wk(hidden))[:, :, None]
        rotated = rotate(q[..., :16], k[..., :16], *kwargs["position_embeddings"], unsqueeze_dim=2)
        q, k = (torch.cat([first, x[..., 16:]], 3) for first, x in zip(rotated, (q, k), strict=True))
        scores = torch.einsum("bsh,bsht->bst", indexer.weights_proj(hidden), (q @ k[:, None, :, 0].mT).relu())
        slots = next(remaining).view(3, keys, 1, K)
        chosen = (slots == torch.arange(3 * keys).view(3, 1, keys, 1)).any(3)[real]
        log_p = (scores[real] / (16 * 32) ** 0.5).where(chosen, -torch.inf).log_softmax(1).where(chosen, 0)
        target = outputs[1].detach().mean(1)[real]
        losses.append((target.xlogy(target) - target * log_p).sum(1).mean())

    for block in stock.model.layers:
        if block.self_attn.indexer is not None:
            block.self_attn.register_forward_hook(add, with_kwargs=True)
    return losses


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_with_the_indexers_loss(model, selections, checkpointing):
    arguments, real = batch("padded", 20)
    stock = replaying(model, selections, [])
    expected_losses = dense_indexer_loss(stock, selections, real)
    if checkpointing:
        model.gradient_checkpointing_enable()
    patched = patch(model, train_indexer=True, backend="reference")
    ours = torch.stack([training_step(model, arguments, real), patched.pop_indexer_loss()])
    theirs = torch.stack([training_step(stock, arguments, real), sum(expected_losses)])
    for losses in (ours, theirs):
        (losses[0] + 3 * losses[1]).backward()
    assert_close(ours, theirs, rms=FLOAT32)
    assert len(selections) == 2 * (1 + checkpointing)
    assert set(gradients(model)) == set(dict(model.named_parameters()))
    for name, gradient in gradients(model).items():
        assert_close(gradient, gradients(stock)[name], rms=4 * FLOAT32, name=name)
    with pytest.raises(RuntimeError, match="there is no indexer loss"):
        patched.pop_indexer_loss()


def test_calls_without_gradients_leave_the_indexers_loss(model):
    """Preference training calls a reference model, or generates, without leaving training mode."""
    ids, patched = torch.randint(50, (2, 12)), patch(model, train_indexer=True, backend="reference")
    weight = indexers(model)[0].wk.weight
    model.train()(ids)
    (expected,) = torch.autograd.grad(patched.pop_indexer_loss(), weight)
    model(ids)
    with torch.no_grad():
        model(ids.flip(1))
    model.generate(ids, max_new_tokens=2)
    assert_close(torch.autograd.grad(patched.pop_indexer_loss(), weight)[0], expected, rms=FLOAT32)


def test_reentrant_checkpointing_trains_all_but_the_indexer(model):
    arguments, stock = batch("plain", K), copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with patch(model, train_indexer=True, backend="reference"), pytest.raises(NotImplementedError, match="reentrant"):
        training_step(model, *arguments)
    with patch(model, backend="reference"):
        training_step(model, *arguments).backward()
    training_step(stock, *arguments).backward()
    assert set(gradients(model)) == set(gradients(stock))
    for name, gradient in gradients(model).items():
        assert_close(gradient, gradients(stock)[name], rms=4 * FLOAT32, name=name)


@pytest.mark.parametrize(("family", "autocast"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_the_kernels_train_and_decode(device, selections, launched, family, autocast):
    """The budget of each gradient comes from the error of transformers itself in float16."""
    model = build(family, num_hidden_layers=1, indexer_types=["full"])
    (arguments, real), overlaps = batch("padded", 10), []
    exact, rounded = (replaying(model.half().float(), selections, overlaps) for _ in range(2))
    stock = replaying(model, selections, overlaps)
    losses = [dense_indexer_loss(each, selections, real) for each in (exact, rounded)]
    patched = patch(model if autocast else model.half(), train_indexer=True, backend="triton")
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        loss = training_step(model, arguments, real) + patched.pop_indexer_loss()
    (256 * loss).backward()
    for each, extra in zip((exact, rounded.half()), losses, strict=True):
        (256 * (training_step(each, arguments, real) + extra[0])).backward()
    for name, gradient in gradients(exact).items():
        assert_close(gradients(model)[name].half(), gradient, eager=gradients(rounded)[name], name=name)
    assert {"prepare_queries_kernel", "prepare_keys_kernel", "score_kernel", "topk_kernel"} < set(launched)

    def decode(model):
        cache = model.eval()(arguments["input_ids"][:1, :-1]).past_key_values
        return model(arguments["input_ids"][:1, -1:], past_key_values=cache).logits

    selections.clear()
    with torch.no_grad(), torch.autocast(device.type, torch.float16, enabled=autocast):
        logits = decode(model)
    assert_close(logits, decode(stock), rms=2.0**-8)
    assert torch.cat(overlaps).mean() > 0.9


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_tensor_grows_with_the_square_of_the_length():
    """On fake tensors, which reach the operators as a GPU's do, and would fail at any read by the host."""
    model, tokens = build("deepseek_v32").half(), 1 << 17
    patched = patch(model, train_indexer=True, backend="triton")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), LargestTensor() as largest:
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        loss = model.train()(ids, torch.ones_like(ids), labels=ids).loss + patched.pop_indexer_loss()
        torch.autograd.grad(loss, list(model.parameters()))
    assert largest.elements == _sparse_layer._SCORES_AT_ONCE < tokens**2 // 100


@torch.no_grad()
def test_an_adapter_on_the_expansion_counts(model):
    ids, change = torch.randint(50, (1, K)), torch.randn(32, 3 * 32) / 8
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, inputs, out: out + inputs[0] @ change)
    expected = model.model(ids).last_hidden_state
    with patch(model, backend="reference"):
        assert_close(model.model(ids).last_hidden_state, expected, rms=FLOAT32)


@torch.no_grad()
def test_undo_and_other_models(model, selections):
    ids, other = torch.randint(50, (1, 20)), copy.deepcopy(model)
    expected, patched = model(ids).logits, patch(model, backend="reference")
    with pytest.raises(ValueError, match="already patched"):
        patch(model)
    assert torch.equal(other(ids).logits, expected)
    assert list(model.state_dict()) == list(other.state_dict())
    patched.undo()
    patched.undo()
    assert torch.equal(model(ids).logits, expected)
    assert not selections


@torch.no_grad()
def test_a_forward_that_a_device_map_has_wrapped(model, selections):
    ids, wrapped = torch.randint(50, (1, 20)), []
    layer = model.model.layers[0].self_attn
    layer._old_forward = layer.forward
    layer.forward = lambda **arguments: wrapped.append(True) or layer._old_forward(**arguments)
    expected = model(ids).logits
    with patch(model, backend="reference"):
        model(ids)
    assert torch.equal(model(ids).logits, expected)
    assert (len(wrapped), len(selections)) == (3, 2)


@torch.no_grad()
@pytest.mark.parametrize("with_accelerate", [False, True])
def test_offloaded_weights(model, device, with_accelerate):
    ids = torch.randint(50, (1, 20))
    with patch(model, backend="reference"):
        expected = model(ids).logits
    if with_accelerate:
        pytest.importorskip("accelerate").cpu_offload(model, execution_device=device)
    else:
        for indexer in indexers(model):
            indexer.k_norm._hf_hook = SimpleNamespace(weights_map=indexer.k_norm.cpu().state_dict())
            indexer.k_norm.to("meta")
    with patch(model, backend="reference"):
        assert_close(model(ids).logits, expected, rms=FLOAT32)


def test_refusals():
    model, ids = build("deepseek_v32", attention_dropout=0.1), torch.randint(50, (1, 4))
    with pytest.raises(ValueError, match="must hold one DeepseekV32Model or GlmMoeDsaModel, but Linear holds 0"):
        patch(model.lm_head)
    stock_cache = model(ids).past_key_values
    patch(model, train_indexer=True, backend="reference")
    cache = model(ids).past_key_values
    for arguments, error, message in [
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, ValueError, r"attention_mask must have shape .*\[1, 4\]"),
        ({"attention_mask": torch.ones(1, 4), "past_key_values": cache}, ValueError, r"\[1, 8\], got \[1, 4\]"),
        ({"output_attentions": True}, NotImplementedError, "output_attentions=True"),
        ({"cu_seq_lens_q": torch.tensor([0, 4]), "past_key_values": cache}, NotImplementedError, "cu_seq_lens_q"),
        ({"cu_seq_lens_q": [0, 4]}, TypeError, "cu_seq_lens_q must be a tensor"),
        ({"is_causal": False}, NotImplementedError, "is_causal=False"),
        ({"past_key_values": stock_cache}, ValueError, "filled by a model that is not patched"),
        ({"past_key_values": transformers.StaticCache(model.config, 9)}, NotImplementedError, "needs a DynamicCache"),
    ]:
        with pytest.raises(error, match=message):
            model(ids, **arguments)
    with pytest.raises(TypeError, match="must be reached by calling its model"):
        model.model.forward(ids)
    with pytest.raises(NotImplementedError, match="attention_dropout must be 0"):
        model.train()(ids)
    with pytest.raises(NotImplementedError, match="needs unquantised keys"):
        model(ids, past_key_values=cache)
    assert cache.get_seq_length() == 4
