"""The attention that vllm-omni calls. It needs nothing of vllm-omni's own."""

from typing import Any

import torch
from torch import Tensor

from .._common.arguments import check_int
from ..api import packed_attention, padded_attention
from ..backends import _Impl
from ._sdpa_conventions import as_mask_or_bias


class PaddedAttentionImpl(_Impl):
    """Reads the whole of vllm-omni's `AttentionMetadata`. Tensors are `[B, S, H, D]`.

    A 2-D mask hides only keys, since some cross-attention layers have a `role` other than "cross".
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
        options: dict[str, Any] = {"causal": self.causal, "scale": self.softmax_scale}
        if attn_metadata is None:
            return padded_attention(query, key, value, **options)
        self._check_metadata(attn_metadata)
        mask, bias = _mask_and_bias(attn_metadata, query, key)
        starts_q, starts_k = _boundaries(attn_metadata, key)
        if starts_q is None:
            return padded_attention(query, key, value, mask, bias=bias, **options)
        if mask is None and bias is None:
            return packed_attention(query[0], key[0], value[0], starts_q, starts_k, **options)[None]

        # Only `padded_attention` takes masks, and its segments are the same for queries and keys.
        if starts_q is not starts_k or query.shape[1] != key.shape[1]:
            raise NotImplementedError(
                "padded_attn takes attn_mask or valid_kv_length with packed sequences only in self-attention, where "
                "cu_seqlens_q and cu_seqlens_k are one tensor"
            )
        positions = torch.arange(key.shape[1], device=key.device)[None]
        segments = torch.searchsorted(starts_q.contiguous(), positions, right=True)
        inside = (segments > 0) & (segments < len(starts_q))
        mask = inside if mask is None else inside.logical_and(mask)
        return padded_attention(query, key, value, mask, segment_ids=segments, bias=bias, **options)

    def _check_metadata(self, metadata: Any) -> None:
        # The `joint_` fields are left alone: the sequence-parallel step has already merged them into these tensors.
        # By the host's rule, a 4-D mask beside the spans says all that they do.
        if metadata.full_attn_spans is not None and (metadata.attn_mask is None or metadata.attn_mask.ndim != 4):
            raise NotImplementedError(
                "padded_attn takes full_attn_spans only with a 4-D attn_mask that spells them out"
            )
        if self.causal and metadata.query_ranges is not None:
            raise NotImplementedError("padded_attn has no causal attention over a share of queries, got query_ranges")
        if (dtype := metadata.extra.get("kv_cache_dtype")) not in (None, "auto", "float"):
            raise NotImplementedError(f"padded_attn does not quantise keys and values, got kv_cache_dtype={dtype!r}")


def _mask_and_bias(metadata: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """What `attn_mask` and `valid_kv_length` hide."""
    batch, keys = key.shape[:2]
    given = metadata.attn_mask
    if isinstance(given, Tensor) and given.is_floating_point() and given.shape == (batch, keys):
        # The host reads this shape as ones and zeros, whatever the dtype.
        given = given.bool()
    mask, bias = as_mask_or_bias("attn_mask", given, query, key)
    valid = metadata.extra.get("valid_kv_length")
    if valid is not None:
        check_int("valid_kv_length", valid, minimum=1)
        if valid > keys:
            raise ValueError(f"valid_kv_length must be at most the {keys} keys, got {valid}")
        if valid < keys:
            # Slicing the keys instead would move the causal diagonal.
            prefix = (torch.arange(keys, device=key.device) < valid).expand(batch, -1)
            mask = prefix if mask is None else prefix.logical_and(mask)
    return mask, bias


def _boundaries(metadata: Any, key: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The packed sequences' boundaries, unless they only mark the trailing padding that `valid_kv_length` hides."""
    extra = metadata.extra
    starts_q, starts_k = extra.get("cu_seqlens_q"), extra.get("cu_seqlens_k")
    if starts_q is None and starts_k is None:
        return None, None
    batch, keys = key.shape[:2]
    valid = extra.get("valid_kv_length")
    # The boundaries live on the device, so judge by what the host knows. With no padding, three may be two sequences
    # under a loose `max_seqlen_k`, so they are read wherever the kernels can.
    can_read = starts_q is starts_k or (starts_q is not None and starts_k is not None and metadata.attn_mask is None)
    if (
        valid is not None
        and (valid < keys or batch > 1 or not can_read)
        and extra.get("max_seqlen_k", 0) >= valid
        and all(x is None or len(x) <= 3 for x in (starts_q, starts_k))
    ):
        return None, None
    if starts_q is None or starts_k is None:
        raise ValueError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
    if batch != 1:
        raise NotImplementedError(f"padded_attn takes packed sequences (cu_seqlens_q) in a batch of 1, got {batch}")
    return starts_q, starts_k
