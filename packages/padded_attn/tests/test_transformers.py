"""Models give the same results with "padded_attn" as with eager attention, or refuse."""

import warnings

import pytest
import torch

from kernel_shared import assert_close
from padded_attn.integrations import _transformers_fallback
from padded_attn.integrations import transformers as integration
from padded_attn.integrations.transformers import register

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# Large weights make attention sharp, so that a wrong key shows.
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 32, "eos_token_id": None}
ONE_LAYER = DECODER | {"num_hidden_layers": 1}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
MODELS = {
    "Bert": SMALL,
    "Llama": DECODER,
    "Mistral": ONE_LAYER | {"sliding_window": 4},
    "ModernBert": SMALL | {"local_attention": 6},
    "Llama4Text": ONE_LAYER | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 64},
    "Gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "GptOss": ONE_LAYER | EXPERTS | {"sliding_window": 4},
    "T5": {"vocab_size": 50, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "Doge": ONE_LAYER | {"keep_window_size": 4},
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(_transformers_fallback, "_said", set())
    register()


@pytest.fixture
def calls(monkeypatch):
    """The inputs and options of each call of the kernels."""
    made, attend = [], integration.attend
    monkeypatch.setattr(integration, "attend", lambda *call: made.append(call) or attend(*call))
    return made


@pytest.fixture
def compare(launched):
    """Run `call(model)`, which returns a dict of tensors, with both implementations."""

    def run(model, call, against="eager"):
        switch(model, against)
        expected = call(model)
        switch(model, "padded_attn")
        actual = call(model)
        assert launched
        for name, wanted in expected.items():
            assert_close(actual[name], wanted, rms=1e-4, name=name)

    return run


def switch(model, implementation):
    # T5's stacks have copies of the configuration, which `set_attn_implementation` passes over.
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(implementation)
    return model


@pytest.fixture
def small(device):
    def make(family, head="Model", **changes):
        config = getattr(transformers, f"{family}Config")(**MODELS.get(family, {}) | changes)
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


def real_tokens(out, inputs):
    """In eager attention, a padded query that sees no key sees them all."""
    mask = inputs.get("attention_mask")
    return out[mask.bool()] if mask is not None and mask.shape == out.shape[:2] else out


def output(inputs):
    return lambda model: {"out": real_tokens(model(**inputs)[0], inputs).detach()}


def output_and_gradients(inputs):
    def call(model):
        out = real_tokens(model(**inputs)[0], inputs)
        # A key bias cancels in the softmax, which leaves only rounding in its gradient.
        weights = {name: x for name, x in model.named_parameters() if x.ndim == 2 or "sinks" in name}
        weights = {name: x for name, x in weights.items() if "layer" in name and "router" not in name}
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


def is_plain(inputs, options):
    return all(x is None for x in (*inputs[5:], options.left, options.right, options.softcap))


@pytest.mark.parametrize("family", ["Bert", "Llama", "ModernBert", "Llama4Text", "Gemma2", "GptOss"])
def test_outputs_and_gradients(compare, small, batch, calls, family):
    compare(small(family), output_and_gradients(batch))
    assert all(inputs.bias is None for inputs, _ in calls)


def test_padded_queries_match_sdpa(compare, small, batch):
    compare(small("Llama", **ONE_LAYER), lambda model: {"out": model(**batch)[0]}, against="sdpa")


def test_position_bias(compare, small, batch):
    compare(small("T5"), output_and_gradients(batch | {"decoder_input_ids": batch["input_ids"][:, :7]}))


def test_a_model_that_computes_with_its_mask(compare, small, batch):
    compare(small("Doge"), output_and_gradients(batch))


def test_sparse_indices(compare, small, batch):
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32}
    config = SMALL | sizes | {"num_hidden_layers": 1, "num_key_value_heads": 2, "index_n_heads": 8, "index_topk": 3}
    compare(small("DeepseekV32", **config), output(batch))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_generation_from_a_left_padded_batch(compare, small, prompts, calls, family, cache):
    compare(small(family, "ForCausalLM", num_hidden_layers=1), generation(prompts, cache_implementation=cache))
    assert all(inputs.bias is None for inputs, _ in calls)


def test_generation_with_position_bias_and_a_static_cache(compare, small, prompts):
    model = small("T5", "ForConditionalGeneration", decoder_start_token_id=0)
    compare(model, generation(prompts, cache_implementation="static"))


CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(),
    "sliding": lambda config: transformers.DynamicCache(config=config),
    "static": lambda config: transformers.StaticCache(config, 20),
    "static without a window": lambda config: transformers.StaticCache(transformers.LlamaConfig(**ONE_LAYER), 20),
}


def in_pieces(batch, cache, masked=True, **options):
    def call(model):
        past, pieces = CACHES[cache](model.config), []
        for start, stop in ((0, 3), (3, 8), (8, 11), (11, 12)):
            mask = batch["attention_mask"][:, :stop] if masked else None
            pieces.append(model(batch["input_ids"][:, start:stop], mask, past_key_values=past, **options)[0])
        return {"out": real_tokens(torch.cat(pieces, 1), batch if masked else {})}

    return torch.no_grad()(call)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("masked", [True, False])
def test_a_prompt_fed_in_pieces(compare, small, batch, calls, cache, masked):
    compare(small("Llama", **ONE_LAYER), in_pieces(batch, cache, masked))
    assert all(is_plain(*call) for call in calls[1:])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", ["Mistral", "Llama4Text"])
def test_windows_and_chunks_fed_in_pieces(compare, small, batch, calls, family, cache):
    compare(small(family), in_pieces(batch, cache))
    assert family == "Llama4Text" or all(inputs.bias is None for inputs, _ in calls)


@pytest.mark.parametrize("cache", CACHES)
def test_a_bidirectional_window_fed_in_pieces(compare, small, batch, cache):
    compare(small("Mistral", sliding_window=5), in_pieces(batch, cache, is_causal=False))


@torch.no_grad()
def test_cross_attention_of_equal_lengths_keeps_every_query(compare, small, batch):
    model = small("Bert", is_decoder=True, add_cross_attention=True)
    memory = {"encoder_hidden_states": torch.randn(2, 12, 64, device=model.device)}
    memory["encoder_attention_mask"] = batch["attention_mask"]
    compare(model, lambda model: {"out": model(batch["input_ids"], **memory)[0]})


def test_a_decoder_can_be_made_bidirectional(compare, small, batch):
    compare(small("Llama"), lambda model: {"out": model(**batch, is_causal=False)[0].detach()})


@pytest.mark.parametrize("shape", [(2, 1, 1, 12), (1, 1, 12, 12), (2, 2, 12, 12)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_4d_mask(compare, small, batch, device, shape, dtype):
    visible = torch.rand(shape, device=device) < 0.5
    visible[..., 0] = True
    mask = visible if dtype == torch.bool else torch.randn(shape, device=device).where(visible, torch.finfo(dtype).min)
    # Eager attention would add a bool mask to its logits.
    compare(small("Llama", **ONE_LAYER), output(batch | {"attention_mask": mask}), against="sdpa")


@pytest.mark.parametrize(
    "overlay",
    [
        {"and_mask_function": lambda batch, head, query, key: (query - key) % 3 == 0},
        {"or_mask_function": lambda batch, head, query, key: key < 7},
        {"block_sequence_ids": torch.tensor([[-1] * 6 + [0] * 4 + [-1] * 2] * 2)},
    ],
    ids=lambda overlay: next(iter(overlay)),
)
def test_a_mask_function_of_the_models_own(compare, small, batch, device, overlay):
    overlay = {name: x.to(device) if torch.is_tensor(x) else x for name, x in overlay.items()}

    def call(model):
        embeds = model.embed_tokens(batch["input_ids"])
        build = transformers.masking_utils.create_sliding_window_causal_mask
        mask = build(model.config, embeds, batch["attention_mask"], None, **overlay)
        return {"out": real_tokens(model(batch["input_ids"], mask)[0], batch)}

    compare(small("Mistral"), call)


def test_a_mask_that_is_edited_in_place(compare, small, batch):
    def call(model):
        mask = transformers.masking_utils.create_causal_mask(
            model.config, model.embed_tokens(batch["input_ids"]), batch["attention_mask"], None
        )
        mask[:, :, 7:, 6].fill_(-torch.inf)
        return {"out": real_tokens(model(batch["input_ids"], mask)[0], batch)}

    compare(small("Llama", **ONE_LAYER), call)


@pytest.mark.parametrize(("queries", "is_causal"), [(12, None), (5, None), (1, None), (12, False)])
def test_a_layer_that_passes_no_mask(device, queries, is_causal):
    q, k, v = (torch.randn(2, 2, tokens, 32, device=device) for tokens in (queries, 12, 12))
    ours, sdpa = (
        transformers.AttentionInterface()[name](torch.nn.Module(), q, k, v, None, scaling=0.3, is_causal=is_causal)[0]
        for name in ("padded_attn", "sdpa")
    )
    assert_close(ours, sdpa, rms=1e-5)


def test_a_causal_layer_that_passes_a_window_and_no_mask(device):
    q, k, v = torch.randn(3, 1, 2, 12, 32, device=device)
    band = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device).tril().triu(-3)
    attention = transformers.AttentionInterface()
    ours = attention["padded_attn"](torch.nn.Module(), q, k, v, None, sliding_window=4)[0]
    assert_close(ours, attention["sdpa"](torch.nn.Module(), q, k, v, band)[0], rms=1e-5)


def test_dropout_applies_in_training_only(compare, small, batch):
    model = small("Llama", **ONE_LAYER, attention_dropout=1.0)  # The one rate at which nothing is left to chance.
    compare(model.train(), output(batch))
    compare(model.eval(), output(batch))


@pytest.fixture
def packed(batch, device):
    """Documents of 7 and 5 tokens in one row, and of 2, 1 and 9 in the other."""
    positions = [[*range(7), *range(5)], [0, 1, 0, *range(9)]]
    return {"input_ids": batch["input_ids"], "position_ids": torch.tensor(positions, device=device)}


def each_document_alone(model, packed):
    starts = (packed["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist()
    documents = packed["input_ids"].flatten().tensor_split(starts)
    return torch.cat([switch(model, "eager")(each[None])[0][0] for each in documents]).view(2, 12, -1)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize("how", ["no cache", "default cache", "static cache", "mask of ones", "boundaries"])
@torch.no_grad()
def test_packed_documents_do_not_see_each_other(small, packed, calls, device, family, how):
    model = small(family)
    expected = each_document_alone(model, packed)
    boundaries = torch.tensor([0, 7, 12, 14, 15, 24], dtype=torch.int32, device=device)
    options = {
        "no cache": {"use_cache": False},
        "default cache": {},
        "static cache": {"past_key_values": transformers.StaticCache(model.config, 20)},
        "mask of ones": {"attention_mask": torch.ones_like(packed["input_ids"])},
        # Rotary embeddings know only distances, so the positions need not start again.
        "boundaries": {"position_ids": None, "cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries},
    }[how]
    assert_close(switch(model, "padded_attn")(**packed | options)[0], expected, rms=1e-4)
    assert all(inputs.bias is None and inputs.segment_ids is calls[0][0].segment_ids for inputs, _ in calls)


@pytest.mark.parametrize(("family", "changes"), [("Persimmon", ONE_LAYER), ("Doge", {"keep_window_size": 12})])
@torch.no_grad()
def test_packed_documents_in_a_model_that_shows_its_layers_no_positions(small, packed, family, changes):
    model = small(family, **changes)
    expected = each_document_alone(model, packed)
    assert_close(switch(model, "padded_attn")(**packed)[0], expected, rms=1e-4)


@torch.no_grad()
def test_packed_documents_in_a_bidirectional_model(small, packed):
    model = small("Mistral", is_causal=False)
    expected = each_document_alone(model, packed)
    assert_close(switch(model, "padded_attn")(**packed)[0], expected, rms=1e-4)


@pytest.mark.parametrize("causal", [True, False])
def test_the_zeros_among_the_positions_of_padding_begin_no_document(compare, small, batch, causal):
    mask = batch["attention_mask"]
    inputs = batch | {"position_ids": (mask.cumsum(1) - 1) * mask, "is_causal": causal}
    compare(small("Llama", **ONE_LAYER), lambda model: {"out": model(**inputs)[0].detach()}, against="sdpa")


def test_positions_do_not_cut_cross_attention(compare, small, batch, packed):
    def call(model):
        layer, states = model.decoder.layers[0].encoder_attn, model.shared(batch["input_ids"])
        return {"out": layer(states, states.flip(0), position_ids=packed["position_ids"])[0]}

    compare(
        small("Bart", vocab_size=50, d_model=32, encoder_layers=1, decoder_layers=1, decoder_attention_heads=1), call
    )


def test_calls_stay_plain_where_the_host_knows_that_they_can(compare, small, batch, calls):
    compare(small("Bert", num_hidden_layers=1), output(batch))
    register(documents_from_positions=False)
    compare(small("Mistral", sliding_window=12), output(batch))
    assert len(calls) == 2 and all(is_plain(*call) for call in calls)


@pytest.mark.parametrize("family", ["Gemma2", "Llama4Text", "ModernBert"])
def test_no_tensor_is_read_on_the_host(small, batch, packed, family):
    """A meta tensor has no values to read. Llama 4's experts need them."""
    model = small(family, **({"moe_layers": []} if family == "Llama4Text" else {}), attn_implementation="padded_attn")
    inputs = {name: x.to("meta") for name, x in (batch | packed).items()}
    assert model.to("meta")(**inputs)[0].shape == (2, 12, 64)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@torch.no_grad()
def test_a_static_cache_compiles_to_one_graph(small, batch, family):
    torch.compiler.reset()
    model = small(family, num_hidden_layers=1, attn_implementation="sdpa")
    expected = model(**batch)[0]
    model.set_attn_implementation("padded_attn")
    past, compiled = transformers.StaticCache(model.config, 20), torch.compile(model, backend="eager", fullgraph=True)
    for run, start, stop in ((model, 0, 7), (compiled, 7, 11), (compiled, 11, 12)):
        out = run(batch["input_ids"][:, start:stop], batch["attention_mask"][:, :stop], past_key_values=past)[0]
        assert_close(out, expected[:, start:stop], rms=1e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_training_compiles_to_one_graph(small, packed, use_cache):
    torch.compiler.reset()
    model = small("Gemma2", num_hidden_layers=1).train()
    weight, grad = model.layers[0].self_attn.k_proj.weight, torch.randn(2, 12, 64, device=model.device)
    expected = each_document_alone(model, packed)
    compiled = torch.compile(switch(model, "padded_attn"), backend="aot_eager", fullgraph=True)
    actual = compiled(**packed, use_cache=use_cache)[0]
    assert_close(actual, expected, rms=1e-4)
    assert_close(*(torch.autograd.grad(out, weight, grad)[0] for out in (actual, expected)), rms=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("Mistral", {}), ("GptOss", {}), ("Mistral", {"is_causal": False}), ("T5", {"d_kv": 512})],
)
def test_wide_heads_are_refused_or_fall_back_with_one_warning(small, batch, family, changes):
    wide = {} if family == "T5" else {"head_dim": 512}
    model = small(family, "EncoderModel" if family == "T5" else "Model", **wide, **changes)
    call = output_and_gradients(batch)
    expected = call(switch(model, "eager"))
    with pytest.raises(NotImplementedError, match=r"heads of more than 256 features.*fallback='sdpa'"):
        call(switch(model, "padded_attn"))
    register(fallback="sdpa")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(model)
        actual = call(model)
    assert sum("go to PyTorch" in str(each.message) for each in caught) == 1
    for name, wanted in expected.items():
        assert_close(actual[name], wanted, rms=1e-4, name=name)


@torch.no_grad()
def test_the_fallback_compiles_and_keeps_documents_apart(small, packed):
    torch.compiler.reset()
    register(fallback="sdpa")
    model = small("Llama", **ONE_LAYER | {"head_dim": 512})
    expected = each_document_alone(model, packed)
    with pytest.warns(UserWarning, match="go to PyTorch"):
        actual = torch.compile(switch(model, "padded_attn"), backend="eager", fullgraph=True)(**packed)[0]
    assert_close(actual, expected, rms=1e-4)


@pytest.mark.parametrize(("family", "config"), [("Bloom", {}), ("GPTJ", {"n_embd": 64, "n_head": 1, "n_layer": 1})])
def test_a_model_with_its_own_attention_keeps_it_and_says_so(small, batch, family, config):
    with pytest.warns(UserWarning, match="code of its own"):
        model = small(family, vocab_size=50, **config, attn_implementation="padded_attn")
    eager = small(family, vocab_size=50, **config, attn_implementation="eager")
    eager.load_state_dict(model.state_dict())
    assert torch.equal(model(**batch)[0], eager(**batch)[0])


@torch.no_grad()
def test_refusals(small, batch, packed, device):
    model, past = small("Llama", **ONE_LAYER, attn_implementation="padded_attn"), transformers.DynamicCache()
    tokens, boundaries = batch["input_ids"], torch.tensor([0, 12, 24], device=device)
    model(tokens, past_key_values=past)
    mask = transformers.masking_utils.create_causal_mask(model.config, model.embed_tokens(tokens), None, None)
    for message, call in {
        "output_attentions": lambda: model(tokens, output_attentions=True),
        "block_indices": lambda: model(tokens, block_indices=tokens),
        "cu_seq_lens_q only with as many keys": lambda: model(tokens, past_key_values=past, cu_seq_lens_q=boundaries),
        "5 queries and 5 keys with a mask that was built for 12 and 12": lambda: model(tokens[:, :5], mask),
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            call()
    with pytest.raises(ValueError, match="fallback must be"):
        register(fallback="eager")


@torch.no_grad()
def test_packing_into_an_allocated_static_cache_is_refused(small, packed, device):
    if device.type != "cpu":
        pytest.skip("an assertion on the GPU ends its context")
    model = small("Llama", **ONE_LAYER, attn_implementation="padded_attn")
    past = transformers.StaticCache(model.config, 20)
    model(packed["input_ids"][:, :2], past_key_values=past)
    model(**packed, past_key_values=past)  # After cached tokens, a position of 0 means nothing.
    past.reset()
    with pytest.raises(RuntimeError, match="static cache that is already allocated"):
        model(**packed, past_key_values=past)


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
