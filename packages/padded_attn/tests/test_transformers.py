"""Models give the same results with "padded_attn" as with "sdpa", or refuse."""

import pytest
import torch

from kernel_shared import assert_close
from padded_attn.integrations.transformers import register

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# Large weights make attention sharp, so that a wrong key shows.
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 32, "eos_token_id": None}


@pytest.fixture(autouse=True)
def _registered():
    register()


@pytest.fixture
def compare(launched):
    """Run `call(model)`, which returns a dict of tensors, with both implementations."""

    def run(model, call):
        model.set_attn_implementation("sdpa")
        expected = call(model)
        model.set_attn_implementation("padded_attn")
        actual = call(model)
        assert launched
        for name, wanted in expected.items():
            assert_close(actual[name], wanted, rms=1e-4, name=name)

    return run


@pytest.fixture
def small(device):
    def make(family, head="Model", **config):
        config = getattr(transformers, f"{family}Config")(**config)
        return getattr(transformers, family + head)(config).to(device).eval()

    return make


@pytest.fixture
def batch(device, make_mask):
    """Padding on the left, and in a hole and on the right."""
    mask = make_mask(12, [(5, 12)], [(0, 3), (6, 10)])
    return {"input_ids": torch.randint(1, 50, (2, 12), device=device), "attention_mask": mask.long()}


@pytest.fixture
def prompts(batch, make_mask):
    return batch | {"attention_mask": make_mask(12, [(5, 12)], [(0, 12)]).long()}


def output_and_gradients(inputs):
    def call(model):
        out = model(**inputs)[0]
        # A key bias cancels in the softmax, which leaves only rounding in its gradient.
        weights = {name: x for name, x in model.named_parameters() if "layer" in name and x.ndim == 2}
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
        return {"out": out, **dict(zip(weights, torch.autograd.grad(out, list(weights.values()), grad), strict=True))}

    return call


def generation(inputs, **options):
    def call(model):
        result = model.generate(
            **inputs,
            **options,
            max_new_tokens=3,
            do_sample=False,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(result.logits)}

    return call


@pytest.mark.parametrize(("family", "config"), [("Bert", SMALL), ("Llama", DECODER)])
def test_outputs_and_gradients(compare, small, batch, family, config):
    compare(small(family, **config), output_and_gradients(batch))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_a_left_padded_batch(compare, small, prompts, cache):
    compare(small("Llama", "ForCausalLM", **DECODER), generation(prompts, cache_implementation=cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("masked", [True, False])
@torch.no_grad()
def test_a_prompt_fed_in_pieces(compare, small, batch, cache, masked):
    def call(model):
        past = transformers.StaticCache(model.config, 20) if cache == "static" else transformers.DynamicCache()
        pieces = {}
        for start, stop in ((0, 7), (7, 11), (11, 12)):
            mask = batch["attention_mask"][:, :stop] if masked else None
            pieces[f"from {start}"] = model(batch["input_ids"][:, start:stop], mask, past_key_values=past)[0]
        return pieces

    compare(small("Llama", **DECODER), call)


@torch.no_grad()
def test_cross_attention_of_equal_lengths_keeps_every_query(compare, small, batch):
    model = small("Bert", **SMALL, is_decoder=True, add_cross_attention=True)
    memory = {"encoder_hidden_states": torch.randn(2, 12, 64, device=model.device)}
    memory["encoder_attention_mask"] = batch["attention_mask"]
    compare(model, lambda model: {"out": model(batch["input_ids"], **memory)[0]})


@torch.no_grad()
def test_a_decoder_can_be_made_bidirectional(compare, small, batch):
    compare(small("Llama", **DECODER), lambda model: {"out": model(**batch, is_causal=False)[0]})


@torch.no_grad()
def test_a_4d_mask_of_keys(compare, small, batch):
    mask = batch["attention_mask"].bool()[:, None, None]
    compare(small("Llama", **DECODER), lambda model: {"out": model(batch["input_ids"], mask)[0]})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_goes_past_a_window_that_holds_the_prompt(compare, small, prompts, cache):
    model = small("Mistral", "ForCausalLM", **DECODER, sliding_window=12)
    compare(model, generation(prompts, cache_implementation=cache))


@torch.no_grad()
def test_a_window_that_no_layer_uses_is_not_refused(compare, small, batch):
    model = small("Qwen2Moe", **DECODER, mlp_only_layers=[0, 1])
    compare(model, lambda model: {"out": model(**batch)[0]})


@pytest.mark.parametrize(("queries", "is_causal"), [(12, None), (5, None), (1, None), (12, False)])
def test_a_layer_that_passes_no_mask(device, queries, is_causal):
    q, k, v = (torch.randn(2, 2, tokens, 32, device=device) for tokens in (queries, 12, 12))
    ours, sdpa = (
        transformers.AttentionInterface()[name](torch.nn.Module(), q, k, v, None, scaling=0.3, is_causal=is_causal)[0]
        for name in ("padded_attn", "sdpa")
    )
    assert_close(ours, sdpa, rms=1e-5)


@torch.no_grad()
def test_a_static_cache_compiles_to_one_graph(small, batch):
    model = small("Llama", **DECODER | {"num_hidden_layers": 1})
    expected = model(**batch)[0]
    model.set_attn_implementation("padded_attn")
    past, compiled = transformers.StaticCache(model.config, 20), torch.compile(model, backend="eager", fullgraph=True)
    for run, start, stop in ((model, 0, 7), (compiled, 7, 11), (compiled, 11, 12)):
        out = run(batch["input_ids"][:, start:stop], batch["attention_mask"][:, :stop], past_key_values=past)[0]
        assert_close(out, expected[:, start:stop], rms=1e-4)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("Mistral", DECODER | {"sliding_window": 11}, "12 tokens exceed this model's window of 11"),
        ("Gemma2", DECODER, "softcap"),
        ("GptOss", DECODER | {"num_local_experts": 4}, "s_aux"),
        ("T5", {"vocab_size": 50, "d_model": 8, "d_ff": 8, "num_layers": 1}, "position_bias"),
    ],
)
def test_models_that_need_more_are_refused(small, batch, family, config, message):
    model = small(family, "EncoderModel" if family == "T5" else "Model", **config, attn_implementation="padded_attn")
    with pytest.raises(NotImplementedError, match=message):
        model(**batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position_ids": torch.arange(12)[None] % 6, "use_cache": False}, "packed position_ids"),
        ({"cu_seq_lens_q": torch.tensor([0, 6, 12])}, "cu_seq_lens_q"),
        ({"attention_mask": torch.ones(2, 1, 12, 12).tril().bool()}, "may differ between heads or queries"),
        ({"attention_mask": torch.zeros(2, 1, 1, 12)}, "no additive mask"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_calls_that_need_more_are_refused(small, batch, device, options, message):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    with pytest.raises(NotImplementedError, match=message):
        small("Llama", **DECODER, attn_implementation="padded_attn")(batch["input_ids"], **options)


def test_dropout_is_refused(small, batch):
    with pytest.raises(NotImplementedError, match=r"dropout, got 0\.1"):
        small("Bert", **SMALL, attn_implementation="padded_attn").train()(**batch)


def test_a_model_with_its_own_attention_fails_rather_than_losing_its_mask(small, batch):
    with pytest.raises(TypeError, match="PaddedAttnMask"):
        small("Bloom", vocab_size=50, attn_implementation="padded_attn")(**batch)


@pytest.fixture
def pretrained(device):
    def load(auto_class, name, texts, **tokenizer_options):
        """Under the interpreter, only the first two layers."""
        layers = {"num_hidden_layers": 2} if device.type == "cpu" else {}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizer_options)
            model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="padded_attn", **layers)
        except OSError as error:
            pytest.skip(f"{name} cannot be fetched: {str(error).splitlines()[0]}")
        return model.to(device), tokenizer(texts, padding=True, return_tensors="pt").to(device)

    return load


TEXTS = ["The capital of France is", "A padded batch holds sentences that are not all of the same"]


def test_pretrained_bert(compare, pretrained):
    model, inputs = pretrained(transformers.AutoModel, "google-bert/bert-base-uncased", TEXTS)
    compare(model, output_and_gradients(inputs))


def test_pretrained_llama(compare, pretrained):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, inputs = pretrained(transformers.AutoModelForCausalLM, name, TEXTS, padding_side="left")
    compare(model, output_and_gradients(inputs))
    for cache in ("dynamic", "static"):
        compare(model, generation(inputs, cache_implementation=cache))
