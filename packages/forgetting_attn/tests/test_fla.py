"""fla's real layer, patched, against its own `forward` with our reference in float64 in place of its kernels."""

import copy
import importlib
import sys
from unittest import mock

import pytest
import torch

from forgetting_attn import reference
from forgetting_attn.integrations.fla import patch, unpatch
from kernel_shared import assert_close
from kernel_shared.testing import output_and_grads

RMS = 3e-3  # Several layers of fp16.


@pytest.fixture
def fla():
    pytest.importorskip("fla.layers.forgetting_attn")
    patch()
    yield importlib.import_module("fla")
    unpatch()


@pytest.fixture
def make_layer(fla, device):
    def make(**options):
        layer = fla.layers.ForgettingAttention(128, 2, 1, **{"layer_idx": 0, **options})
        torch.nn.init.constant_(layer.f_proj.bias, 3)  # A long memory, so that a wrong key shows.
        return layer.to(device, torch.float16)

    return make


@pytest.fixture
def states(device):
    return torch.randn(3, 40, 128, device=device).half()


@pytest.fixture
def mask(device):
    """Padded on the left, on the right, and in the middle."""
    mask = torch.ones(3, 40, dtype=torch.int64, device=device)
    mask[0, :7] = mask[1, 33:] = mask[2, 10:15] = mask[2, 36] = 0
    return mask


def new_cache():
    return importlib.import_module("fla.models.utils").Cache()


def exactly(layer, states, real=None):
    """Each row's real tokens alone, through the unpatched layer."""
    layer = copy.deepcopy(layer).double()
    real = torch.ones_like(states[..., 0], dtype=torch.bool) if real is None else real.bool()

    def attend(q, k, v, g, **_):
        return reference.parallel_forgetting_attn(q, k, v, g, window_size=layer.window_size)

    unpatch()
    out = torch.zeros_like(states, dtype=torch.float64)
    with mock.patch("fla.layers.forgetting_attn.parallel_forgetting_attn", attend):
        for row, chosen in enumerate(real):
            out[row, chosen] = layer(states[row, chosen][None].double())[0][0]
    patch()
    return out


def generate(layer, states, mask, stops):
    cache = new_cache()
    with torch.no_grad():
        steps = zip([0, *stops], stops, strict=False)
        return torch.cat([layer(states[:, a:b], None if mask is None else mask[:, :b], cache)[0] for a, b in steps], 1)


def assert_same_training(actual, expected, states):
    grad = torch.randn_like(states)
    for got, wanted in zip(*(output_and_grads(each, [states], grad) for each in (actual, expected)), strict=True):
        assert_close(got, wanted, rms=RMS)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"window_size": 9, "use_output_gate": True, "qkv_bias": True}])
def test_training(make_layer, states, mask, options, masked):
    layer, mask = make_layer(**options), mask if masked else None
    assert_same_training(lambda x: layer(x, mask)[0], lambda x: exactly(layer, x, mask), states)


def test_queries_and_keys_are_normalised(make_layer, states):
    layer = make_layer(qk_norm=True)
    layer.q_norm, layer.k_norm = torch.nn.Tanh(), torch.nn.Softsign()  # fla's norms need a GPU, and refuse float64.
    assert_close(layer(states)[0], exactly(layer, states), rms=RMS)


def test_packed_sequences(make_layer, states, device):
    layer, cu_seqlens = make_layer(window_size=30), torch.arange(0, 121, 40, device=device)
    packed = lambda x: layer(x.view(1, 120, 128), cu_seqlens=cu_seqlens)[0].view(x.shape)  # noqa: E731
    assert_same_training(packed, lambda x: exactly(layer, x), states)


def test_a_batch_from_the_flattening_collator(make_layer, states, device):
    collate = pytest.importorskip("transformers").DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": [1] * 40}] * 3)
    keywords = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "input_ids"}
    layer = make_layer()
    packed = lambda x: layer(x.view(1, 120, 128), **keywords)[0].view(x.shape)  # noqa: E731
    assert_same_training(packed, lambda x: exactly(layer, x), states)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("window_size", "stops"), [(None, [20, 36, 37, 38, 40]), (9, [30, 31, 32, 33])])
def test_generation(make_layer, states, mask, window_size, stops, masked, launched):
    layer, mask = make_layer(window_size=window_size), mask if masked else None
    out = generate(layer, states, mask, stops)
    assert launched.count("decode_kernel") >= 2
    assert_close(out, exactly(layer, states, mask)[:, : stops[-1]], rms=RMS)


def test_a_single_token_keeps_its_gradient(make_layer, states):
    layer = make_layer()
    assert_same_training(lambda x: layer(x)[0], lambda x: exactly(layer, x), states[:, :1].contiguous())


def test_a_whole_model_generates_the_same_with_and_without_its_cache(fla, device):
    config = fla.models.ForgettingTransformerConfig(
        hidden_size=128, num_hidden_layers=2, num_heads=2, num_kv_heads=1, vocab_size=50, fuse_norm=False
    )
    model = fla.models.ForgettingTransformerForCausalLM(config)
    for block in model.model.layers:
        block.mlp = torch.nn.Identity()  # fla's needs a GPU.
        block.mlp.forward = lambda x, **_: x
    model = model.to(device, torch.float16).eval()
    prompt = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]], device=device)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompt, attention_mask=(prompt != 0).long(), pad_token_id=0, **options)
    alone = model(result.sequences[:1, 2:-1], use_cache=False).logits[0, -3:]
    assert_close(torch.stack(result.logits)[:, 0], alone, rms=RMS)


def test_refusals_leave_the_cache_alone(make_layer, states, mask, device):
    layer, cache, cu_seqlens = make_layer(window_size=9), new_cache(), torch.tensor([0, 40], device=device)
    layer(states[:, :4], None, cache)
    token = states[:, :1]
    for message, call in {
        "output_attentions must be False": lambda: layer(token, None, cache, output_attentions=True),
        "cu_seqlens cannot be combined": lambda: layer(token, None, cache, cu_seqlens=cu_seqlens),
        "cu_seq_lens_q cannot be combined": lambda: layer(token, None, cache, cu_seq_lens_q=cu_seqlens),
        "with attention_mask": lambda: layer(states[:1], mask[:1], cu_seqlens=cu_seqlens),
        "one token at a time after the prompt, got 40": lambda: layer(states, None, cache),
        r"attention_mask must have shape \[B, T\]": lambda: layer(token, mask[:, None], cache),
        "must cover all 5 cached and new tokens, got 1": lambda: layer(token, mask[:, :1], cache),
        "needs a layer_idx": lambda: make_layer(layer_idx=None)(token, None, cache),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.get_seq_length(0) == 4


def test_patching_twice_is_undone_at_once(fla):
    layer = fla.layers.ForgettingAttention
    patch()
    assert layer.forward.__module__.startswith("forgetting_attn")
    for _ in range(2):
        unpatch()
        assert layer.forward.__module__ == "fla.layers.forgetting_attn"


def test_a_missing_fla_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.layers.forgetting_attn", None)
    with pytest.raises(ModuleNotFoundError, match="pip install flash-linear-attention"):
        patch()


def test_the_results_match_flas_own_kernels(make_layer, states, mask, monkeypatch):
    # Left to tune themselves, these would compile sixty variants.
    for module, name in (
        ("utils.cumsum", "chunk_global_cumsum_scalar_kernel"),
        ("attn.decoding", "naive_attn_decoding_kernel"),
    ):
        tuner = getattr(importlib.import_module(f"fla.ops.{module}"), name).fn
        monkeypatch.setattr(tuner, "configs", tuner.configs[:1])
    layer, grad = make_layer(use_output_gate=True), torch.randn_like(states)

    def results():
        trained = output_and_grads(lambda x: layer(x, mask)[0], [states], grad)
        return *trained, generate(layer, states, mask, [30, 31, 32])

    ours = results()
    unpatch()
    for got, wanted in zip(ours, results(), strict=True):
        assert_close(got, wanted, rms=2 * RMS)
