"""Builds any of transformers' model types at a tiny size, with random weights and a padded batch to match."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

TOKENS, WINDOW, VOCABULARY = 24, 8, 128
MOST_PARAMETERS = 65_000_000

# Each size, under the names that configurations have for it.
_WIDTHS = "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim word_embed_proj_dim"
_HEAD_SIZES = "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim"
_SIZES = {
    64: f"{_WIDTHS} image_size out_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_shared_experts",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim rotary_dim mamba_d_state mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim",
    # With random weights, VITS would otherwise speak for minutes.
    32: "upsample_initial_channel speaking_rate",
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size",
    WINDOW: "sliding_window attention_chunk_size local_attention index_topk keep_window_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth"
# Some configurations leave these empty, although their models need them.
_NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts vocab_size"


def tiny_config(default: Any, layers: int, sizes: dict[str, int], fill: bool) -> Any:
    """Like `default`, but small and without dropout."""
    values = {field.name: vars(default).get(field.name, field.default) for field in dataclasses.fields(default)}
    grouped = values.get("num_key_value_heads") not in (None, values.get("num_attention_heads"))
    sizes = sizes | {"num_key_value_heads": 2 if grouped else 4}
    settings = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = tiny_config(value, layers, sizes, fill)
        elif value is None and fill and name in _NEEDED.split() and name in sizes:
            settings[name] = sizes[name]
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            if "drop" in name or "jitter" in name or name.endswith(("_time_prob", "_feature_prob")):
                settings[name] = type(value)(0)
            elif name in _DEPTHS.split():
                settings[name] = min(value, layers)
            elif name in sizes:
                settings[name] = sizes[name]
            elif name.endswith("_token_id") and value >= VOCABULARY:
                settings[name] = 1
    if "use_sliding_window" in values:
        settings |= {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    return type(default)(**{name: value for name, value in settings.items() if name in values})


def candidates(model_type: str) -> Iterator[Any]:
    """Configurations to try in turn. Some settings suit only their default, such as a head size or a layer pattern."""
    default = transformers.AutoConfig.for_model(model_type)
    own_heads = {name: size for name, size in _SMALL.items() if name not in _HEAD_SIZES.split()}
    heads_of_128 = own_heads | dict.fromkeys(_WIDTHS.split(), 512)
    own_widths = {name: size for name, size in own_heads.items() if size not in (64, 4)}
    variants = [(6, _SMALL, False), (6, _SMALL, True), (6, own_heads, True), (100, _SMALL, True)]
    for layers, sizes, fill in (*variants, (2, heads_of_128, True), (2, own_widths, False)):
        # Configurations check themselves, and raise errors of many kinds.
        with contextlib.suppress(Exception):
            yield tiny_config(default, layers, sizes, fill)


def build(config: Any, implementation: str) -> Any:
    """The same weights for every implementation."""
    with torch.device("meta"):
        size = transformers.AutoModel.from_config(config, attn_implementation=implementation).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Default weights make attention nearly uniform, and leave biases and sinks at zero.
            if weight.ndim == 2:
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif "sink" in name:
                weight.normal_()
    return model.train()


def padded_batch(model: Any, pad_left: bool) -> dict[str, Tensor]:
    """One row of text or sound is padded on the right. With `pad_left`, the other row of text is on the left."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    if "input_ids" in accepted:
        inputs["input_ids"] = torch.randint(3, 100, (2, TOKENS), generator=generator)
        inputs["attention_mask"] = torch.ones(2, TOKENS, dtype=torch.long)
        inputs["attention_mask"][0, :3] = not pad_left
        inputs["attention_mask"][1, -5:] = 0
        # Models such as CLIP pool at the end-of-text token, and without one at the first, which is padding here.
        end = getattr(config.get_text_config(), "eos_token_id", None)
        inputs["input_ids"][:, -6] = end if isinstance(end, int) else VOCABULARY - 1
    elif "input_values" in accepted:
        inputs["input_values"] = torch.randn(2, 8000, generator=generator)
        inputs["attention_mask"] = (torch.arange(8000) < torch.tensor([[8000], [6000]])).long()
    elif "input_features" in accepted:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        if hasattr(config, "max_source_positions"):  # Whisper's kind takes one length, with time last.
            inputs["input_features"] = torch.randn(2, bins, 2 * config.max_source_positions, generator=generator)
        else:
            inputs["input_features"] = torch.randn(2, 200, bins, generator=generator)
            inputs["attention_mask"] = (torch.arange(200) < torch.tensor([[200], [150]])).long()
    if "pixel_values" in accepted and (not inputs or hasattr(model, "get_text_features")):
        side = getattr(getattr(config, "vision_config", config), "image_size", 64)
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(2, 3, *sides, generator=generator)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (2, TOKENS - 4), generator=generator)
    return inputs
