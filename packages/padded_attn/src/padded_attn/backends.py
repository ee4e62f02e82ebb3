"""Attention backends in the form that vllm-omni's diffusion layers call. Tensors are `[B, S, H, D]`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ._common.arguments import check_flag, check_int, check_number, check_shape, check_tensor
from .api import padded_attention


@dataclass
class AttentionMetadata:
    attn_mask: Tensor | None = None
    """`[B, Sk]`, true for a real token. `SDPAImpl` also takes a 4-D mask, boolean or additive."""


class _Impl:
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        role: str = "self",
        **extra: Any,
    ) -> None:
        """`prefix` names the layer. `extra` holds the options that a host passes for other backends."""
        check_int("num_heads", num_heads, minimum=1)
        check_int("head_size", head_size, minimum=1)
        check_number("softmax_scale", softmax_scale)
        check_flag("causal", causal)
        if num_kv_heads is not None:
            check_int("num_kv_heads", num_kv_heads, minimum=1)
        # The head counts are not enforced, since sequence parallelism hands each rank a share of the heads.
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.head_size = head_size
        self.softmax_scale = softmax_scale
        self.causal = causal
        self.prefix = prefix
        self.role = role
        self.extra = extra

    def _check_query(self, query: Tensor) -> None:
        check_tensor("query", query)
        check_shape("query", query, "B, S, H, head_size", (None, None, None, self.head_size))


class FlashAttentionImpl(_Impl):
    """Runs `padded_attention`. A 2-D mask also hides queries when `role` is not "cross" and Sq == Sk."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: AttentionMetadata | None = None
    ) -> Tensor:
        self._check_query(query)
        mask = None if attn_metadata is None else attn_metadata.attn_mask
        hides_queries = (
            isinstance(mask, Tensor) and mask.ndim == 2 and self.role != "cross" and mask.shape[1] == query.shape[1]
        )
        query_mask = mask if hides_queries else None
        return padded_attention(
            query, key, value, mask, query_mask=query_mask, causal=self.causal, scale=self.softmax_scale
        )


class SDPAImpl(_Impl):
    """Runs PyTorch's `scaled_dot_product_attention`, independently of the kernel. A 2-D mask hides only keys."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: AttentionMetadata | None = None
    ) -> Tensor:
        self._check_query(query)
        mask = None if attn_metadata is None else attn_metadata.attn_mask
        if mask is not None:
            mask = _as_sdpa_mask(mask, query, key)
        queries, keys = query.shape[1], key.shape[1]
        # PyTorch's own flag takes no mask beside it, and aligns the first query with the first key.
        if self.causal and (mask is not None or queries != keys):
            past = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
            mask = past if mask is None else mask.masked_fill(~past, -torch.inf if mask.is_floating_point() else False)
        out = scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=mask,
            is_causal=self.causal and mask is None,
            scale=self.softmax_scale,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        return out.transpose(1, 2)


def _as_sdpa_mask(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    check_tensor("attn_mask", mask, device=query.device)
    if mask.ndim == 4:
        return mask.to(query.dtype) if mask.is_floating_point() else mask != 0
    check_shape("attn_mask", mask, "B, Sk", (key.shape[0], key.shape[1]))
    if mask.is_floating_point():
        raise TypeError(f"a 2-D attn_mask must be bool or integer, got {mask.dtype}; an additive mask must be 4-D")
    return mask[:, None, None] != 0
