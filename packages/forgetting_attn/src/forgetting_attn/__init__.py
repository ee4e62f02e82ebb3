"""Forgetting Transformer attention in Triton."""

from . import reference
from .api import forgetting_attn_decode, parallel_forgetting_attn, pruned_share

__all__ = ["forgetting_attn_decode", "parallel_forgetting_attn", "pruned_share", "reference"]
