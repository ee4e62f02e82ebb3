"""Hugging Face diffusers: `model.set_attention_backend(register())`."""

from typing import Any

from torch import Tensor

from ..api import padded_attention
from ._sdpa_conventions import align_first_tokens, as_key_mask, refuse_dropout

__all__ = ["register"]

# The names that diffusers lets a model select without asking for another package.
_REPLACEABLE = ("_native_flash", "_native_cudnn", "_native_efficient", "_native_math", "native")


def register(replaces: str = "_native_flash") -> str:
    """Put the kernel behind one of diffusers' backend names for the whole process, and return that name.

    The list of names is closed, so one must be given up. The default is a backend that takes no mask. "native" is the
    one that every model uses unless told otherwise.
    """
    if replaces not in _REPLACEABLE:
        raise ValueError(f"replaces must be one of {', '.join(_REPLACEABLE)}, got {replaces!r}")
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    _AttentionBackendRegistry.register(AttentionBackendName(replaces))(_attention)
    # Registering leaves the old backend's claim in place.
    _AttentionBackendRegistry._supports_context_parallel.discard(replaces)
    return replaces


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    _parallel_config: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are `[B, S, H, D]`. diffusers silently drops any argument that is not named here.

    `enable_gqa` and `deterministic` ask for what the kernel does anyway.
    """
    refuse_dropout(dropout_p)
    if tuple(window_size) != (-1, -1):
        raise NotImplementedError(f"padded_attn has no sliding window, got window_size={window_size}")
    if softcap:
        raise NotImplementedError(f"padded_attn has no soft-capped logits, got softcap={softcap}")
    if return_attn_probs:
        raise NotImplementedError("padded_attn never forms the weights for return_attn_probs; return_lse is available")
    if _parallel_config is not None and _parallel_config.context_parallel_config is not None:
        raise NotImplementedError("padded_attn has no context parallelism")
    mask = None if attn_mask is None else as_key_mask("attn_mask", attn_mask, query, key)
    if is_causal:
        key, value, mask = align_first_tokens(query, key, value, mask)
    if return_lse:
        return padded_attention(query, key, value, mask, causal=is_causal, scale=scale, return_lse=True)
    return padded_attention(query, key, value, mask, causal=is_causal, scale=scale)
