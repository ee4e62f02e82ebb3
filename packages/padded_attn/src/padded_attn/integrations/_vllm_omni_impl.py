"""The attention that vllm-omni calls. It needs nothing of vllm-omni's own."""

from typing import Any

import torch
from torch import Tensor

from .._common.arguments import check_int
from ..api import padded_attention
from ..backends import _Impl
from ._sdpa_conventions import as_key_mask


class PaddedAttentionImpl(_Impl):
    """Reads the whole of vllm-omni's `AttentionMetadata`. Tensors are `[B, S, H, D]`.

    A mask hides only keys, since some cross-attention layers have a `role` other than "cross".
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        qkv_layout: str | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        **extra: Any,
    ) -> None:
        if qkv_layout not in (None, "BSND"):
            raise NotImplementedError(f"padded_attn takes qkv_layout 'BSND', got {qkv_layout!r}")
        if backend_kwargs:
            raise NotImplementedError(f"padded_attn takes no backend_kwargs, got {', '.join(backend_kwargs)}")
        super().__init__(num_heads, head_size, softmax_scale, causal, num_kv_heads, prefix, **extra)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        self._check_query(query)
        mask = None if attn_metadata is None else self._key_mask(attn_metadata, query, key)
        return padded_attention(query, key, value, mask, causal=self.causal, scale=self.softmax_scale)

    def _key_mask(self, metadata: Any, query: Tensor, key: Tensor) -> Tensor | None:
        # The `joint_` fields are left alone: the sequence-parallel step has already merged them into these tensors.
        if metadata.full_attn_spans is not None:
            raise NotImplementedError("padded_attn cannot mix causal and full attention, got full_attn_spans")
        if self.causal and metadata.query_ranges is not None:
            raise NotImplementedError("padded_attn has no causal attention over a share of queries, got query_ranges")
        if (dtype := metadata.extra.get("kv_cache_dtype")) not in (None, "auto", "float"):
            raise NotImplementedError(f"padded_attn does not quantise keys and values, got kv_cache_dtype={dtype!r}")

        mask = None if metadata.attn_mask is None else as_key_mask("attn_mask", metadata.attn_mask, query, key)
        batch, keys = key.shape[:2]
        valid = _valid_keys(metadata.extra, keys)
        if valid == keys:
            return mask
        # Slicing the keys instead would move the causal diagonal.
        prefix = (torch.arange(keys, device=key.device) < valid).expand(batch, -1)
        return prefix if mask is None else prefix.logical_and(mask)


def _valid_keys(extra: dict[str, Any], keys: int) -> int:
    """How many keys come before the trailing padding. Packing is taken only where it says no more than that."""
    valid = extra.get("valid_kv_length")
    if valid is not None:
        check_int("valid_kv_length", valid, minimum=1)
        if valid > keys:
            raise ValueError(f"valid_kv_length must be at most the {keys} keys, got {valid}")
    boundaries = [extra[name] for name in ("cu_seqlens_q", "cu_seqlens_k") if extra.get(name) is not None]
    # The boundaries live on the device, so judge by what the host knows.
    if boundaries and (valid is None or extra.get("max_seqlen_k", 0) < valid or any(len(x) > 3 for x in boundaries)):
        raise NotImplementedError(
            "padded_attn has no packed sequences; it takes cu_seqlens only for one sequence and its trailing padding, "
            "with valid_kv_length and max_seqlen_k giving that sequence's length"
        )
    return keys if valid is None else valid
