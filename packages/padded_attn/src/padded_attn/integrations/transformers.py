"""Hugging Face transformers: call `register()`, then load a model with `attn_implementation="padded_attn"`."""

import torch
from torch import Tensor

from .._attention.call import attend
from .._attention.ops import Options
from ._sdpa_conventions import align_first_tokens, as_key_mask, refuse_dropout
from ._transformers_mask import PaddedAttnMask, build_mask

__all__ = ["register"]

_NAME = "padded_attn"
# Models forward all their keyword arguments to attention, so only those known to change its result can be refused.
_REFUSED = {
    "softcap": "soft-capped logits",
    "s_aux": "attention sinks",
    "position_bias": "additive position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cu_seq_lens_q": "packed sequences",
    "cu_seq_lens_k": "packed sequences",
}


def register() -> str:
    """Make "padded_attn" a valid `attn_implementation`, and return that name. Calling it again is harmless."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    # Without this, the mask would silently arrive as None.
    AttentionMaskInterface.register(_NAME, build_mask)
    return _NAME


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PaddedAttnMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    output_attentions: bool | None = False,
    **options: object,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`. As in "sdpa", a mask overrides `is_causal` and the window."""
    refuse_dropout(dropout)
    if output_attentions:
        raise NotImplementedError("padded_attn never forms the weights for output_attentions; use 'eager' attention")
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            raise NotImplementedError(f"padded_attn has no {feature}, but {type(module).__name__} passed {name}")

    queries, keys = query.shape[2], key.shape[2]
    mask: Tensor | None
    if isinstance(attention_mask, PaddedAttnMask):
        if attention_mask.refusal:
            raise NotImplementedError(attention_mask.refusal)
        causal, mask = attention_mask.causal, attention_mask.real_keys
        if causal and attention_mask.shape[2:] != (queries, keys):
            raise ValueError(
                f"the causal mask was built for {attention_mask.shape[2]} queries and {attention_mask.shape[3]} keys, "
                f"but {type(module).__name__} passed {queries} and {keys}"
            )
        key, value = attention_mask.select(key), attention_mask.select(value)
        # A model may be spread over several devices.
        mask = None if mask is None else mask.to(query.device)
    elif attention_mask is not None:
        if attention_mask.ndim != 4:
            raise NotImplementedError(
                f"{type(module).__name__} passed a {attention_mask.ndim}-D mask of its own, from which padded_attn "
                "cannot tell whether attention is causal"
            )
        causal, mask = False, as_key_mask("attention_mask", attention_mask, query.transpose(1, 2), key.transpose(1, 2))
    else:
        if sliding_window is not None and keys > sliding_window:
            raise NotImplementedError(
                f"padded_attn has no sliding window, and {keys} keys exceed sliding_window={sliding_window}"
            )
        causal = bool(queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal))
        mask = None
        if causal and queries != keys:
            aligned = align_first_tokens(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None)
            key, value = aligned[0].transpose(1, 2), aligned[1].transpose(1, 2)
    # Padded queries are computed: transformers does not say whether a layer attends to its own sequence.
    return attend(query, key, value, mask, None, Options(causal, scaling, heads_first=True))[0], None
