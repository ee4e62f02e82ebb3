"""Continuous batching gives the tokens of plain `generate` with eager attention, and their probabilities."""

from collections import Counter

import pytest
import torch

from padded_attn.integrations import _transformers_paged
from padded_attn.integrations.transformers import register

transformers = pytest.importorskip("transformers")

# Large weights make attention sharp, so that a wrong key shows.
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3, "pad_token_id": 0}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"eos_token_id": None, "bos_token_id": None}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
MODELS = {
    "Llama": {},
    "Mistral": {"sliding_window": 6},
    "Gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "GptOss": EXPERTS | {"sliding_window": 6},
    # Its values are narrower than its keys.
    "MiMoV2Flash": {"v_head_dim": 8, "layer_types": ["full_attention"] * 2, "mlp_layer_types": ["dense"] * 2},
}
# Prompts come in chunks, beside other requests' single tokens.
BATCHING = {"block_size": 4, "num_blocks": 64, "max_batch_tokens": 12, "use_cuda_graph": False}
PADDING = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}


@pytest.fixture(autouse=True)
def _registered():
    register()


@pytest.fixture(autouse=True)
def _room_for_the_cache(monkeypatch):
    """Without psutil, transformers finds no memory on the CPU."""
    handler = "transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler"
    monkeypatch.setattr(f"{handler}.get_available_memory", lambda _: 2**30)


@pytest.fixture
def reference_on_the_cpu(monkeypatch):
    """A GPU runs the kernels all the same."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(name):
        function = getattr(_transformers_paged, name)
        monkeypatch.setattr(_transformers_paged, name, lambda *x, **y: counts.update([name]) or function(*x, **y))

    for name in ("append", "paged_attention", "packed_attention"):
        count(name)
    return counts


@pytest.fixture
def small(device):
    def make(family, **changes):
        config = getattr(transformers, f"{family}Config")(**SMALL | MODELS[family] | changes)
        model = getattr(transformers, f"{family}ForCausalLM")(config).to(device).eval()
        model.set_attn_implementation("padded_attn")
        return model

    return make


def draw_prompts(*lengths):
    return [torch.randint(1, 50, (length,)).tolist() for length in lengths]


def check(model, prompts, new_tokens=7, **batching):
    chosen = model.config._attn_implementation
    generation = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**BATCHING | batching, return_logprobs=True)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    assert model.config._attn_implementation == chosen
    model.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert result.error is None
        ids = torch.tensor([prompt], device=model.device)
        plain = model.generate(ids, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True)
        assert result.generated_tokens == plain.sequences[0, len(prompt) :].tolist()
        assert result.logprobs == pytest.approx(torch.cat(plain.logits).log_softmax(1).amax(1).tolist(), abs=1e-3)


@pytest.fixture
def padded_batches(monkeypatch):
    """Pad as for CUDA graphs, on any device."""
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_models(small, reference_on_the_cpu, request, calls, family, padded):
    if padded:
        request.getfixturevalue("padded_batches")
    check(small(family), draw_prompts(3, 29, 1, 10, 17), **PADDING)
    assert bool(calls["append"]) == ("sliding_window" not in MODELS[family])
    assert bool(calls["paged_attention"]) == (family != "Mistral")


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GptOss"])
def test_the_kernels(small, padded_batches, launched, family):
    model = small(family, num_attention_heads=2, num_key_value_heads=1)
    check(model, draw_prompts(2, 14, 3), new_tokens=3, num_blocks=24, **PADDING)
    assert "decode_kernel" in launched and ("append_kernel" in launched) == (family == "Llama")


@pytest.mark.parametrize("batching", [{"block_size": 12}, {"block_size": 5}, {"max_blocks_per_request": 0}])
def test_without_a_block_table_the_cache_is_still_read_in_place(small, reference_on_the_cpu, calls, batching):
    check(small("Llama"), draw_prompts(3, 29, 10), **batching)
    assert not calls["append"]
    assert calls["packed_attention"] == SMALL["num_hidden_layers"], "only the first step has nothing cached"


def test_a_request_that_outgrows_the_block_table(small, reference_on_the_cpu):
    check(small("Llama"), draw_prompts(3, 5), max_blocks_per_request=2)


def test_shared_prefixes(small, reference_on_the_cpu, monkeypatch):
    cache, matched = transformers.generation.continuous_batching.PagedAttentionCache, []
    search = cache.search_prefix_match
    monkeypatch.setattr(cache, "search_prefix_match", lambda *x: matched.append(search(*x)) or matched[-1])
    prefix, *endings = draw_prompts(13, 9, 2, 6)
    check(small("Llama"), [prefix + ending for ending in endings])
    assert max(matched) == 12


def test_the_paged_name_serves_only_generate_batch(small, reference_on_the_cpu, device):
    model = small("Llama")
    model = transformers.AutoModelForCausalLM.from_config(model.config, attn_implementation="paged|padded_attn")
    with pytest.raises(ValueError, match="needs the cache of generate_batch"):
        model.to(device).eval()(torch.ones(1, 3, dtype=torch.long, device=device))
    check(model, draw_prompts(3, 14))


def test_an_installed_flash_attention_does_not_take_over(small, reference_on_the_cpu, calls, monkeypatch):
    api = transformers.generation.continuous_batching.continuous_api
    monkeypatch.setattr(api, "is_flash_attn_3_available", lambda **_: True)
    check(small("Llama"), draw_prompts(3))
    assert calls


def test_other_attentions_get_no_block_table(small, calls):
    model = small("Llama")
    model.set_attn_implementation("paged|sdpa")
    check(model, draw_prompts(3, 14))
    assert not calls


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attention_mask": torch.zeros(1)}, "attention_mask"),
        ({"position_bias": torch.zeros(1)}, "position_bias"),
        ({"indices": torch.zeros(1)}, "indices"),
        ({"dropout": 0.1}, "dropout"),
        ({"is_causal": False}, "is_causal"),
        ({"output_attentions": True}, "output_attentions"),
        ({"value": torch.zeros(1, 1, 1, 512)}, "heads of more than 256"),
    ],
)
def test_refusals(keywords, message):
    call = dict.fromkeys(("query", "key", "value"), torch.zeros(1, 1, 1, 16)) | {"attention_mask": None}
    with pytest.raises(NotImplementedError, match=message):
        transformers.AttentionInterface()["paged|padded_attn"](torch.nn.Module(), **call | keywords, cache=object())


@pytest.mark.gpu  # It also passes under the interpreter, but takes minutes there.
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_compile(small, family):
    torch.compiler.reset()
    whole = transformers.CompileConfig(fullgraph=True, dynamic=True, backend="aot_eager", mode=None)
    compiling = {"varlen_compile_config": whole, "decode_compile_config": whole}
    model = small(family, num_attention_heads=2, num_key_value_heads=1)
    check(model, draw_prompts(3, 14), new_tokens=3, num_blocks=24, **compiling, **PADDING)


@pytest.mark.gpu
@pytest.mark.parametrize("use_async_batching", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_cuda_graphs(small, monkeypatch, family, use_async_batching):
    # In deterministic mode, PyTorch runs the cache's own `index_copy_` by a path that users' graphs never take.
    torch.use_deterministic_algorithms(False)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
    prompts = draw_prompts(3, 29, 1, 10, 17)
    check(small(family), prompts, new_tokens=12, use_cuda_graph=True, use_async_batching=use_async_batching, **PADDING)
    assert replays


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_buffers_that_a_busy_gpu_clears_late(small, monkeypatch, family, use_cuda_graph):
    torch.use_deterministic_algorithms(False)
    buffers = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    clear = buffers._reset_static_tensors

    def clear_late(self, full_reset=False):
        if self.device.type == "cuda":
            torch.cuda._sleep(200_000_000)
        clear(self, full_reset)

    monkeypatch.setattr(buffers, "_reset_static_tensors", clear_late)
    prompts = draw_prompts(3, 29, 1, 10, 17)
    check(small(family), prompts, new_tokens=12, use_cuda_graph=use_cuda_graph, use_async_batching=True, **PADDING)
