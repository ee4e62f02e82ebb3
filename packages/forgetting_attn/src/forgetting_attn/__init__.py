"""Forgetting Transformer attention in Triton."""

from . import reference
from .api import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn, pruned_share

__all__ = ["count_forgotten", "forgetting_attn_decode", "parallel_forgetting_attn", "pruned_share", "reference"]
