"""Hugging Face transformers: call `register()`, then load a model with `attn_implementation="padded_attn"`."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .._attention.call import attend
from .._attention.inputs import Inputs, Options
from .._common.arguments import check_flag
from ._sdpa_conventions import as_mask_or_bias, combine_biases
from ._transformers_fallback import attend_by_sdpa, beyond_the_kernels, say_once, spare_models_with_own_attention
from ._transformers_mask import PaddedAttnMask, Pattern
from ._transformers_packing import show_documents_to_masks, with_documents
from ._transformers_paged import attend_to_paged_cache, treat_like_flash_attention
from ._transformers_patterns import build_mask

__all__ = ["register"]

_NAME = "padded_attn"
_PAGED_NAME = f"paged|{_NAME}"


def register(*, fallback: Literal["sdpa"] | None = None, documents_from_positions: bool = True) -> str:
    """Make "padded_attn" a valid `attn_implementation`, and return that name. The latest call's options hold.

    `generate_batch` switches such a model to "paged|padded_attn", which becomes valid too and has no options.

    Args:
        fallback: With "sdpa", a call that the kernels cannot do, such as one with heads of 512, goes to PyTorch's
            `scaled_dot_product_attention`, with one warning. Otherwise it raises `NotImplementedError`.
        documents_from_positions: Whether a real token whose position id is 0 begins a document, unless earlier tokens
            are cached. `False` spares batches that are never packed the cost of segment ids.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    if fallback not in (None, "sdpa"):
        raise ValueError(f"fallback must be 'sdpa' or None, got {fallback!r}")
    check_flag("documents_from_positions", documents_from_positions)
    AttentionInterface.register(_NAME, partial(_attention, fallback is not None, documents_from_positions))
    # Without this, the mask would silently arrive as None.
    AttentionMaskInterface.register(_NAME, build_mask)
    show_documents_to_masks(_NAME, documents_from_positions)
    spare_models_with_own_attention(_NAME)
    # This name has no mask function, so that models build no mask.
    AttentionInterface.register(_PAGED_NAME, attend_to_paged_cache)
    treat_like_flash_attention(_NAME, _PAGED_NAME)
    # So it warns while torch.compile traces, and does not break the graph. As a decorator, this would import Triton.
    torch.compiler.assume_constant_result(say_once)
    return _NAME


def _attention(
    falls_back: bool,
    documents_from_positions: bool,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PaddedAttnMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    output_attentions: bool | None = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`. Models forward all their keywords, so unknown ones must pass."""
    if output_attentions:
        raise NotImplementedError("padded_attn never forms the weights for output_attentions; use 'eager' attention")
    if block_indices is not None:
        raise NotImplementedError(
            f"padded_attn has no block-sparse attention, but {type(module).__name__} passed block_indices"
        )

    # As in "sdpa", a mask overrides `is_causal` and the window.
    built = None
    if isinstance(attention_mask, PaddedAttnMask):
        built, pattern = attention_mask, attention_mask.pattern
        if built.shape[2] != query.shape[2] or built.shape[3] != key.shape[2]:
            _check_lengths(module, built, query.shape[2], key.shape[2])
    elif attention_mask is None:
        pattern = _pattern_without_mask(module, query.shape[2], key.shape[2], is_causal, sliding_window)
    else:
        # Such a mask says all, and does not tell the zeros among the positions of padding from the others.
        pattern, position_ids = _pattern_of_tensor(module, attention_mask, query, key), None

    bias = position_bias
    if indices is not None:
        chosen = torch.zeros((*indices.shape[:2], key.shape[2]), dtype=torch.bool, device=indices.device)
        bias = combine_biases(bias, chosen.scatter(2, indices.long(), True)[:, None])
    if pattern.live_keys is not None:
        bias = None if bias is None else pattern.select(bias.expand(*bias.shape[:-1], key.shape[2]), -1)
        key, value = pattern.select(key, 2), pattern.select(value, 2)
    if not documents_from_positions or query.shape[2] == 1:
        position_ids = None
    if position_ids is not None or cu_seq_lens_q is not None:
        pattern = with_documents(module, pattern, built, query, key.shape[2], cu_seq_lens_q, position_ids)

    # A model may be spread over several devices.
    real_keys = None if pattern.real_keys is None else pattern.real_keys.to(query.device)
    segment_ids = None if pattern.segment_ids is None else pattern.segment_ids.to(query.device)
    if pattern.bias is not None:
        bias = combine_biases(bias, pattern.bias.to(query.device))
    # Padded queries are computed: transformers does not say whether a layer attends to its own sequence.
    inputs = Inputs(query, key, value, real_keys, None, s_aux, bias, segment_ids)
    options = Options(pattern.causal, scaling, True, None, True, pattern.left, pattern.right, softcap, dropout)
    obstacle = beyond_the_kernels(query, value)
    if obstacle is None:
        return attend(inputs, options)[0], None
    problem = f"padded_attn has no kernel for {obstacle}, which {type(module).__name__} has"
    if not falls_back:
        raise NotImplementedError(f"{problem}; register(fallback='sdpa') sends such calls to PyTorch")
    say_once(f"{problem}, so those calls go to PyTorch's scaled_dot_product_attention")
    return attend_by_sdpa(inputs, options), None


def _check_lengths(module: torch.nn.Module, mask: PaddedAttnMask, queries: int, keys: int) -> None:
    """A mask of padding alone serves any number of queries, and one that hides nothing serves any keys too."""
    causal, real_keys, *others = mask.pattern
    if causal or any(x is not None for x in others) or (real_keys is not None and real_keys.shape[1] != keys):
        raise NotImplementedError(
            f"padded_attn cannot tell which keys are visible, since {type(module).__name__} passed {queries} queries "
            f"and {keys} keys with a mask that was built for {mask.shape[2]} and {mask.shape[3]}"
        )


def _pattern_without_mask(
    module: torch.nn.Module, queries: int, keys: int, is_causal: bool | None, window: int | None
) -> Pattern:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not causal:
        return Pattern()
    # As in "sdpa", a lone query stands at the last key, and several begin at the first.
    if queries > keys:
        raise NotImplementedError(
            f"padded_attn takes is_causal with no more queries than keys, got {queries} and {keys}"
        )
    live = keys if queries == 1 else queries
    left = window - 1 if window is not None and live > window else None
    return Pattern(bool(queries > 1), left=left, live_keys=None if live == keys else live)


def _pattern_of_tensor(module: torch.nn.Module, mask: Tensor, query: Tensor, key: Tensor) -> Pattern:
    if mask.ndim < 3:
        raise NotImplementedError(
            f"{type(module).__name__} passed a {mask.ndim}-D mask of its own, from which padded_attn cannot tell "
            "whether attention is causal"
        )
    real_keys, bias = as_mask_or_bias("attention_mask", mask, query.transpose(1, 2), key.transpose(1, 2))
    return Pattern(False, real_keys, bias=bias)
