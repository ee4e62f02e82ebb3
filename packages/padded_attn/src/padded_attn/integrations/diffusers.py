"""Hugging Face diffusers: `model.set_attention_backend(register())`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._common.attention.heads import LARGEST_HEAD_SIZE
from ..api import padded_attention
from ._flash_conventions import as_softcap, as_window
from ._sdpa_conventions import align_first_tokens, as_mask_or_bias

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
    if return_attn_probs:
        raise NotImplementedError("padded_attn never forms the weights for return_attn_probs; return_lse is available")
    if _parallel_config is not None and _parallel_config.context_parallel_config is not None:
        raise NotImplementedError("padded_attn has no context parallelism")
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise NotImplementedError(
            f"padded_attn takes a tensor as attn_mask, got {type(attn_mask).__name__}; "
            "FlexAttention's BlockMask needs the backend 'flex'"
        )
    mask, bias = as_mask_or_bias("attn_mask", attn_mask, query, key)
    window, cap = as_window(window_size), as_softcap(softcap)
    if query.shape[3] > LARGEST_HEAD_SIZE and window is None and cap is None and not return_lse:
        visible = bias if mask is None else mask[:, None, None].bool()
        return _attend_wide_heads(query, key, value, visible, dropout_p, is_causal, scale)

    queries, keys = query.shape[1], key.shape[1]
    if is_causal and queries != keys:
        if window is not None:
            raise NotImplementedError(
                "is_causal aligns the first tokens and window_size the last, so padded_attn takes both only with as "
                f"many queries as keys, got {queries} and {keys}"
            )
        if queries > keys:
            is_causal, window = False, (None, queries - keys)
        else:
            key, value, mask = align_first_tokens(query, key, value, mask)
            bias = None if bias is None else bias[..., :queries]
    options: dict[str, Any] = {"window": window, "softcap": cap, "dropout_p": dropout_p, "return_lse": return_lse}
    return padded_attention(query, key, value, mask, bias=bias, causal=is_causal, scale=scale, **options)


def _attend_wide_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """`MMAudioVAE` asks for "native" by name because its heads are wide, and has no way to choose another backend."""
    if not torch.compiler.is_compiling():  # A warning would break the graph.
        warnings.warn(f"padded_attn leaves heads wider than {LARGEST_HEAD_SIZE} to PyTorch's attention", stacklevel=1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2)
