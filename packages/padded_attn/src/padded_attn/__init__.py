"""Attention with padding anywhere, read straight from the masks."""

from . import reference
from .api import packed_attention, padded_attention, paged_attention
from .backends import AttentionMetadata, FlashAttentionImpl, SDPAImpl

__version__ = "0.2.0"

__all__ = [
    "AttentionMetadata",
    "FlashAttentionImpl",
    "SDPAImpl",
    "packed_attention",
    "padded_attention",
    "paged_attention",
    "reference",
]
